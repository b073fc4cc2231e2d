"""Decoding, sampling and preparing the frames of real videos."""
