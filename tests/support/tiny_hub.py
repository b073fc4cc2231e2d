"""Folders like a hub model's, with a config and a processor but no weights."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "<pad>", "Describe", "this", "video", "."]
SPECIAL = {"video_token": "<video>", "image_token": "<image>"}
VIDEO, IMAGE = len(WORDS), len(WORDS) + 1
TEXT = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {
    "num_key_value_heads": 2,
    "vocab_size": 50,
    "max_position_embeddings": 100,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate([*WORDS, *SPECIAL.values()])}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    # Qwen's processor takes only its own tokenizer in transformers 4. In 5 that class would drop our vocabulary.
    is_version_4 = transformers.__version__.startswith("4.")
    kind = transformers.Qwen2TokenizerFast if is_version_4 else transformers.PreTrainedTokenizerFast
    return kind(tokenizer_object=words, pad_token="<pad>", extra_special_tokens=SPECIAL)


def qwen(folder, text=None, vision=None):
    """Qwen2-VL: patches of 2 x 14 x 14, and a connector inside the vision encoder that joins 2 x 2 of them."""
    text = text or TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}
    vision = vision or {"depth": 2, "embed_dim": 32, "hidden_size": 48, "num_heads": 2, "mlp_ratio": 2}
    tokens = {"video_token_id": VIDEO, "image_token_id": IMAGE, "vision_start_token_id": 0}
    transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **tokens).save_pretrained(folder)
    any_size = {"shortest_edge": 28 * 28, "longest_edge": 10**7}
    parts = transformers.Qwen2VLImageProcessor(), tokenizer(), transformers.Qwen2VLVideoProcessor(size=any_size)
    transformers.Qwen2VLProcessor(*parts).save_pretrained(folder)
    return f"hf:{folder}"


def llava(folder):
    """LLaVA-OneVision: SigLIP on 4 x 4 patches of each frame, and a connector whose output is pooled to 2 x 2."""
    vision = {"model_type": "siglip_vision_model", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8, "vision_use_head": False}
    text = TEXT | {"model_type": "qwen2"}
    tokens = {"video_token_index": VIDEO, "image_token_index": IMAGE}
    transformers.LlavaOnevisionConfig(vision_config=vision, text_config=text, **tokens).save_pretrained(folder)
    size = {"height": 32, "width": 32}
    transformers.LlavaOnevisionProcessor(
        image_processor=transformers.LlavaOnevisionImageProcessor(size=size),
        tokenizer=tokenizer(),
        video_processor=transformers.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=16,
    ).save_pretrained(folder)
    return f"hf:{folder}"
