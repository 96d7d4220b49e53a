"""Models of the transformers library. Each public function here is named in the tests, and builds one model."""

import json

import numpy as np
import torch
import transformers as hf

from tests.graph.exports.exporting import Exportable
from tests.support.hub import model_file
from tests.support.photos import NAMES, photo

VOCABULARY = 1000
ENCODER = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 256}
POOLED = "last_hidden_state", "pooler_output"
BOXES = "logits", "pred_boxes"


def _photos(size):
    def inputs(rows, length):
        squares = [photo(name)[:: 300 // size, :: 300 // size][:size, :size] for name in NAMES[:rows]]
        return {"pixel_values": np.ascontiguousarray(np.stack(squares).transpose(0, 3, 1, 2) / np.float32(64) - 2)}

    return inputs


def _tokens(rows, length):
    """Rows of different lengths, padded on the right with RoBERTa's padding token."""
    mask = (np.arange(length) < np.linspace(length, length // 2, rows).astype(int)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(3, VOCABULARY, (rows, length))
    return {"input_ids": np.where(mask, ids, 1), "attention_mask": mask}


def _tokens_and_types(rows, length):
    return _tokens(rows, length) | {"token_type_ids": np.random.default_rng(1).integers(0, 2, (rows, length))}


def _spectrograms(rows, length):
    return {"input_features": np.random.default_rng(0).standard_normal((rows, 80, 100), np.float32)}


def _trained(model_class, repo_id, **options):
    model_file(repo_id, "config.json")
    folder = model_file(repo_id, "model.safetensors").parent
    module, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return module


def _seeded(model_class, **config):
    """Adds noise to the library's initial weights, whose biases are 0 and whose matrices let the signal fade."""
    torch.manual_seed(0)
    module = model_class(model_class.config_class(**config))
    with torch.no_grad():
        for weight in module.parameters():
            weight += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
    return module


def vit_b16():
    return Exportable(_trained(hf.ViTForImageClassification, "google/vit-base-patch16-224"), _photos(224), ("logits",))


def dinov2_small():
    return Exportable(_trained(hf.Dinov2Model, "facebook/dinov2-small"), _photos(224), POOLED)


def minilm():
    return Exportable(_trained(hf.BertModel, "sentence-transformers/all-MiniLM-L6-v2"), _tokens_and_types, POOLED)


def detr():
    """The checkpoint's backbone is timm's ResNet-50. The library has the same network under other names."""
    repo_id, stem = "facebook/detr-resnet-50", "model.embedder.embedder"
    names = {r"model\.conv1": f"{stem}.convolution", r"model\.bn1": f"{stem}.normalization"}
    for stage in range(4):
        old, new = rf"layer{stage + 1}\.(\d+)", rf"encoder.stages.{stage}.layers.\1"
        names[rf"{old}\.downsample\.0"] = f"{new}.shortcut.convolution"
        names[rf"{old}\.downsample\.1"] = f"{new}.shortcut.normalization"
        for layer in range(3):
            names[rf"{old}\.conv{layer + 1}"] = f"{new}.layer.{layer}.convolution"
            names[rf"{old}\.bn{layer + 1}"] = f"{new}.layer.{layer}.normalization"
    backbone = {"backbone": None, "backbone_config": hf.ResNetConfig(out_features=["stage4"])}
    config = hf.DetrConfig(**json.loads(model_file(repo_id, "config.json").read_text()) | backbone)
    return Exportable(
        _trained(hf.DetrForObjectDetection, repo_id, config=config, key_mapping=names), _photos(288), BOXES
    )


def bert_with_eager_attention():
    module = _seeded(hf.BertModel, **ENCODER, vocab_size=VOCABULARY, attn_implementation="eager")
    return Exportable(module, _tokens_and_types, POOLED)


def roberta():
    return Exportable(_seeded(hf.RobertaModel, **ENCODER, vocab_size=VOCABULARY), _tokens, POOLED)


def clip_text():
    module = _seeded(hf.CLIPTextModelWithProjection, **ENCODER, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=2)
    return Exportable(module, _tokens, ("text_embeds", "last_hidden_state"))


def clip_vision():
    return Exportable(
        _seeded(hf.CLIPVisionModelWithProjection, **ENCODER, image_size=96), _photos(96), ("image_embeds",)
    )


def t5_encoder():
    return Exportable(
        _seeded(hf.T5EncoderModel, vocab_size=VOCABULARY, d_model=128, d_ff=256, num_layers=2, num_heads=2), _tokens
    )


def whisper_encoder():
    encoder = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 256, "max_source_positions": 50}
    module = _seeded(hf.WhisperModel, **encoder, d_model=128, decoder_layers=1, decoder_attention_heads=2)
    return Exportable(module.encoder, _spectrograms)


def segformer():
    stages = {"depths": [1, 1], "hidden_sizes": [32, 64], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    stages |= {"patch_sizes": [7, 3], "strides": [4, 2], "sr_ratios": [4, 1]}
    module = _seeded(hf.SegformerForSemanticSegmentation, **stages, num_encoder_blocks=2, decoder_hidden_size=32)
    return Exportable(module, _photos(64), ("logits",))


def swin():
    """The second block of the first stage has shifted windows, and so a mask."""
    module = _seeded(hf.SwinModel, image_size=56, embed_dim=64, depths=[2, 1], num_heads=[2, 4])
    return Exportable(module, _photos(56), POOLED)


def convnext():
    return Exportable(
        _seeded(hf.ConvNextModel, num_stages=2, hidden_sizes=[64, 128], depths=[1, 1]), _photos(64), POOLED
    )


def rt_detr():
    """Two feature levels and one decoder layer, since its export is slow."""
    backbone = hf.RTDetrResNetConfig(embedding_size=16, hidden_sizes=[16, 32, 64], depths=[1, 1, 1], out_indices=[2, 3])
    encoder = {"encoder_in_channels": [32, 64], "feat_strides": [8, 16], "encode_proj_layers": [1]}
    encoder |= {"encoder_hidden_dim": 64, "encoder_attention_heads": 2, "encoder_ffn_dim": 128}
    decoder = {"decoder_in_channels": [64, 64], "num_feature_levels": 2, "decoder_layers": 1, "num_queries": 20}
    decoder |= {"d_model": 64, "decoder_attention_heads": 2, "decoder_ffn_dim": 128}
    options = {"backbone_config": backbone, "freeze_backbone_batch_norms": False, "num_labels": 7}
    module = _seeded(hf.RTDetrForObjectDetection, **options, **encoder, **decoder).eval()
    # With its initial statistics, the image fades away in the convolutions. So they are measured on the photos.
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1
    with torch.no_grad():
        module(torch.from_numpy(_photos(96)(4, None)["pixel_values"]))
    return Exportable(module, _photos(96), BOXES)


class _YoloHead(torch.nn.Module):
    """A head without non-maximum suppression, as in YOLOv10: it keeps the best anchors, then their best classes."""

    BINS, CLASSES, KEPT, STRIDES = 8, 6, 10, (8, 16)

    def __init__(self):
        super().__init__()
        self.levels = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.Conv2d(3, 16, stride, stride),
                torch.nn.SiLU(),
                torch.nn.Conv2d(16, 4 * self.BINS + self.CLASSES, 3, padding=1),
            )
            for stride in self.STRIDES
        )

    def forward(self, pixel_values):
        maps = [level(pixel_values) for level in self.levels]
        grids = [torch.meshgrid(*(torch.arange(n) + 0.5 for n in x.shape[2:]), indexing="ij") for x in maps]
        anchors = torch.cat([torch.stack([x, y]).flatten(1) for y, x in grids], 1)
        strides = torch.cat([torch.full_like(y, s).flatten() for (y, _), s in zip(grids, self.STRIDES, strict=True)])
        sides, logits = torch.cat([x.flatten(2) for x in maps], 2).split([4 * self.BINS, self.CLASSES], 1)
        distances = (sides.unflatten(1, (4, self.BINS)).softmax(2) * torch.arange(self.BINS)[:, None]).sum(2)
        boxes = torch.cat([anchors - distances[:, :2], anchors + distances[:, 2:]], 1).mul(strides).transpose(1, 2)
        scores = logits.sigmoid().transpose(1, 2)

        best = scores.amax(2).topk(self.KEPT).indices[..., None]
        boxes, scores = boxes.gather(1, best.repeat(1, 1, 4)), scores.gather(1, best.repeat(1, 1, self.CLASSES))
        scores, pairs = scores.flatten(1).topk(self.KEPT)
        boxes = boxes[torch.arange(boxes.shape[0])[:, None], pairs // self.CLASSES]
        return {"boxes": boxes, "scores": scores, "labels": pairs % self.CLASSES}


def yolo_head():
    torch.manual_seed(0)
    return Exportable(_YoloHead(), _photos(64), ("boxes", "scores", "labels"))
