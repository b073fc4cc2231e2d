"""What the cost buys: accuracy on labelled videos."""
