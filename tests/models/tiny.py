"""Tiny random-weight models of the real classes, saved with real processors. Every layer is 32 wide."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
import transformers as tf
from PIL import Image
from timm.models._hub import save_for_hf
from tokenizers import Tokenizer, models, pre_tokenizers

from pixelwall.models.loading import load_model

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "\n", "describe", "this", "image", "."]
MARKS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|image_pad|>"]
MARKS += ["<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IDS = {token: index for index, token in enumerate(WORDS + MARKS)}
BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION = {**BLOCKS, "image_size": 32, "patch_size": 8, "initializer_range": 0.05}
SPECIAL = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**BLOCKS, **SPECIAL}
LLAMA = {**TEXT, "model_type": "llama", "num_key_value_heads": 2}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def tokenizer(**named):
    backend = Tokenizer(models.WordLevel(IDS, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    backend.add_special_tokens(MARKS)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=named,
    )


def plain(model_class, **config):
    return lambda: (model_class(model_class.config_class(**config)), tf.CLIPImageProcessor(**CROPPED))


def idefics(model_class):
    config = model_class.config_class(
        vision_config=VISION, text_config=LLAMA, image_token_id=IDS["<image>"], scale_factor=2, pad_token_id=0
    )
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    return model_class(config), tf.Idefics3Processor(images, tokenizer(), image_seq_len=4)


def qwen(model_class, processor_class, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = model_class.config_class(
        vision_config={"depth": 3, "hidden_size": 32, "num_heads": 2, "patch_size": 4, **vision},
        text_config={**TEXT, "num_key_value_heads": 2, "rope_parameters": rope},
        image_token_id=IDS["<|image_pad|>"],
        video_token_id=IDS["<|video_pad|>"],
        vision_start_token_id=IDS["<|vision_start|>"],
        vision_end_token_id=IDS["<|vision_end|>"],
    )
    images = tf.Qwen2VLImageProcessor(patch_size=4, min_pixels=16 * 16, max_pixels=48 * 48)
    return model_class(config), processor_class(images, tokenizer(), tf.Qwen2VLVideoProcessor())


def llava():
    config = tf.LlavaConfig(
        vision_config={**VISION, "model_type": "clip_vision_model"},
        text_config=LLAMA,
        image_token_id=IDS["<image>"],
    )
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessor(**CROPPED), tokenizer(), 8, "default", num_additional_image_tokens=1
    )
    return tf.LlavaForConditionalGeneration(config), processor


def blip(model_class, text, processor_class, tokenizers):
    config = model_class.config_class(
        vision_config=VISION,
        qformer_config={**BLOCKS, "encoder_hidden_size": 32, "vocab_size": 32},
        text_config=text,
        num_query_tokens=4,
        image_token_index=IDS["<image>"],
    )
    model = model_class(config)
    torch.nn.init.normal_(model.query_tokens)
    parts = [tokenizer() for _ in range(tokenizers)]
    return model, processor_class(tf.BlipImageProcessor(**SQUARE), *parts, num_query_tokens=4)


def florence():
    vision = {"depths": [1, 2], "patch_size": [7, 3], "patch_stride": [4, 2], "patch_padding": [3, 1]}
    vision |= {
        "patch_prenorm": [False, True],
        "embed_dim": [32, 32],
        "num_heads": [2, 2],
        "num_groups": [2, 2],
    }
    text = {**SPECIAL, "model_type": "bart", "d_model": 32}
    for side in ("encoder", "decoder"):
        text |= {f"{side}_layers": 3, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    config = tf.Florence2Config(
        vision_config={**vision, "window_size": 4, "projection_dim": 32},
        text_config=text,
        image_token_id=IDS["<image>"],
    )
    images = tf.CLIPImageProcessor(**SQUARE, do_center_crop=False, image_seq_length=17)
    return tf.Florence2ForConditionalGeneration(config), tf.Florence2Processor(
        images, tokenizer(image_token="<image>")
    )


OPT = {**TEXT, "model_type": "opt", "ffn_dim": 48, "word_embed_proj_dim": 32}
T5 = {**SPECIAL, "model_type": "t5", "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 2}
T5["decoder_start_token_id"] = 0
TIMM = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2, "reg_tokens": 2}

ENCODERS = {
    "timm": None,
    "vit": plain(tf.ViTForImageClassification, **VISION),
    "deit": plain(tf.DeiTModel, **VISION),
    "dinov2": plain(tf.Dinov2Model, **VISION),
    "dinov2-registers": plain(tf.Dinov2WithRegistersModel, **VISION),
    "clip": plain(tf.CLIPModel, vision_config=VISION, text_config=TEXT),
    "clip-vision": plain(tf.CLIPVisionModelWithProjection, **VISION),
    "siglip": plain(tf.SiglipModel, vision_config=VISION, text_config=TEXT),
    "siglip-vision": plain(tf.SiglipVisionModel, **VISION),
}
VLMS = {
    "idefics3": lambda: idefics(tf.Idefics3ForConditionalGeneration),
    "smolvlm": lambda: idefics(tf.SmolVLMForConditionalGeneration),
    "qwen2-vl": lambda: qwen(tf.Qwen2VLForConditionalGeneration, tf.Qwen2VLProcessor, embed_dim=32),
    "qwen2.5-vl": lambda: qwen(
        tf.Qwen2_5_VLForConditionalGeneration,
        tf.Qwen2_5_VLProcessor,
        out_hidden_size=32,
        intermediate_size=48,
        window_size=16,
        fullatt_block_indexes=[2],
    ),
    "llava": llava,
    "blip-2": lambda: blip(tf.Blip2ForConditionalGeneration, OPT, tf.Blip2Processor, 1),
    "instructblip": lambda: blip(tf.InstructBlipForConditionalGeneration, T5, tf.InstructBlipProcessor, 2),
    "florence2": florence,
}
BUILDERS = ENCODERS | VLMS


@cache
def folder_of(name):
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if name == "timm":
            model = timm.create_model("vit_tiny_patch16_224", **TIMM)
            save_for_hf(model, folder, model_args=TIMM, safe_serialization=True)
        else:
            for part in BUILDERS[name]():
                part.save_pretrained(folder)
    return str(folder)


@cache
def tiny(name, **preprocessing):
    return load_model(folder_of(name), preprocessing=preprocessing, device="cpu", dtype=torch.float32)


def smooth(seed, size=(40, 40)):
    """A soft picture, standing for a clean one."""
    coarse = np.random.default_rng(seed).integers(40, 216, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def noisy(seed, size=(40, 40)):
    """`smooth(seed)` under strong noise, standing for an attacked one."""
    pixels = np.asarray(smooth(seed, size)) + np.random.default_rng(seed).choice(
        [-90, 90], (size[1], size[0], 3)
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
