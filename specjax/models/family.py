"""What a family of models is. This base class reads the layers that most of them have, which are Llama's."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from kernels_pallas.linear import Activation
from specjax.errors import ConfigError
from specjax.layers.attention import AttentionConfig
from specjax.layers.decoder_layer import LayerConfig
from specjax.layers.mixer import MixerConfig
from specjax.layers.mlp import FeedForwardConfig, MLPConfig
from specjax.layers.moe import MoEConfig
from specjax.layers.rope import Rope
from specjax.models.config import ModelConfig
from specjax.models.config_file import positive, rope_parameters
from specjax.models.vision.config import VisionConfig
from specjax.weights.checkpoint import Checkpoint
from specjax.weights.stacked_experts import unstack_experts

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class Family:
    """Reads a `config.json`, says what each layer is, and names the checkpoint's tensors.

    A subclass overrides what differs, as a rule by `dataclasses.replace` on what this class returns.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # the values of `model_type` that it serves
    defaults: ClassVar[Mapping[str, Any]] = {}  # for keys that a config leaves out
    activation_key: ClassVar[str] = "hidden_act"
    expert_width_key: ClassVar[str] = "moe_intermediate_size"
    overflows_float16: ClassVar[bool] = False  # whether its activations pass that type's range, so it is refused
    reads_mlp_bias: ClassVar[bool] = True  # whether it has an `mlp_bias`
    partial_rope: ClassVar[bool] = False  # whether it has a `partial_rotary_factor`
    interleaved_experts: ClassVar[bool] = False  # whether the rows of gate and up take turns in a stack of experts
    unread: ClassVar[tuple[str, ...]] = ()  # how the names of tensors start that may be left, such as an encoder's
    only_values: ClassVar[Mapping[str, Any]] = {}  # of keys that would change the result: any other is refused

    def __init__(self, config: Mapping[str, Any], context_length: int | None = None) -> None:
        """`context_length` is the context to serve, if the user has set one."""
        self.config: dict[str, Any] = {**self.defaults, **self.text_config(config)}
        self._context_length = context_length
        for key, value in self.only_values.items():
            if self.config.get(key) not in (None, value):
                raise ConfigError(f"{key} {self.config[key]!r} is not supported ({value!r} is)")

    @classmethod
    def for_config(cls, config: Mapping[str, Any]) -> type["Family"]:
        """The class that reads this config. It is another one where a `model_type` wraps several language models."""
        return cls

    def text_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """The language model's keys."""
        return config

    def positive(self, key: str, default: int | None = None) -> int:
        return positive(self.config, key, default)

    def _first_key(self, *keys: str) -> str:
        """The first of these that the config has, or else the last."""
        return next((key for key in keys if key in self.config), keys[-1])

    def model(self) -> ModelConfig:
        layers = tuple(self.layer(index) for index in range(self.positive("num_hidden_layers")))
        hidden = self.positive("hidden_size")
        model = ModelConfig(
            vocab_size=self.positive("vocab_size"),
            hidden_size=hidden,
            intermediate_size=self.positive("intermediate_size", 2 * hidden),
            layer_configs=layers,
            context_length=self.positive("max_position_embeddings", 2048),
            norm_eps=layers[-1].norm_eps,
            tie_word_embeddings=bool(self.config.get("tie_word_embeddings")),
        )
        context = max([model.context_length, *(rope.reach for rope in model.ropes)])
        return dataclasses.replace(model, context_length=min(context, model.rope_limit or context))

    def layer(self, index: int) -> LayerConfig:
        return LayerConfig(
            hidden_size=self.positive("hidden_size"),
            norm_eps=float(self.config.get("rms_norm_eps", 1e-6)),
            mixer=self.mixer(index),
            mlp=self.mlp(index),
        )

    def mixer(self, index: int) -> MixerConfig:
        """A family overrides this where some layer has something else in place of grouped-query attention."""
        return self.attention(index)

    def attention(self, index: int) -> AttentionConfig:
        heads = self.positive("num_attention_heads")
        head_dim = self.positive("head_dim", self.positive("hidden_size") // heads)
        bias = bool(self.config.get("attention_bias"))
        return AttentionConfig(
            num_heads=heads,
            num_kv_heads=self.positive("num_key_value_heads", heads),
            head_dim=head_dim,
            rope=self.rope(index, head_dim),
            window=self.window(index),
            qkv_bias=bias,
            out_bias=bias,
        )

    def mlp(self, index: int) -> FeedForwardConfig:
        bias = self.reads_mlp_bias and bool(self.config.get("mlp_bias"))
        return MLPConfig(width=self.positive("intermediate_size"), activation=self.activation(), bias=bias)

    def experts(self) -> MoEConfig:
        """Experts that are routed by a softmax, for a family's `mlp` to return."""
        return MoEConfig(
            num_experts=self.positive(self._first_key("n_routed_experts", "num_local_experts", "num_experts")),
            experts_per_token=self.positive("num_experts_per_tok"),
            width=self.positive(self.expert_width_key),
            activation=self.activation(),
            normalise=bool(self.config.get("norm_topk_prob")),
        )

    def activation(self) -> Activation:
        """Of the gate in every MLP and expert."""
        key = self.activation_key
        name = self.config.get(key, "silu")
        if name not in _ACTIVATIONS:
            raise ConfigError(f"{key} {name!r} is not supported ({', '.join(_ACTIVATIONS)} are)")
        return _ACTIVATIONS[name]

    def rope(self, index: int, head_dim: int) -> Rope:
        options = self.rope_options(index)
        if any(isinstance(value, Mapping) for value in options.values()):
            raise ConfigError("rope_parameters for each layer type are not supported for this model_type")
        share = options.get("partial_rotary_factor") or 1
        if share != 1 and not self.partial_rope:
            raise ConfigError(f"partial_rotary_factor {share} is not supported for this model_type")
        max_positions = self.positive("max_position_embeddings", 2048)
        return Rope.from_options(options, head_dim=head_dim, max_positions=max_positions, context=self._context_length)

    def rope_options(self, index: int) -> dict[str, Any]:
        """A layer's RoPE, under the keys of `rope_parameters`."""
        options = rope_parameters(self.config)
        for key in ("rope_theta", "partial_rotary_factor"):
            options[key] = options.get(key) or self.config.get(key) or self.defaults.get(key)
        return options

    def window(self, index: int) -> int | None:
        """`layer_types` says which layers slide. Without it, `slides` does."""
        has_window = self.config.get("sliding_window", 4096) is not None
        kinds = self.layer_types("full_attention", "sliding_attention")
        if kinds and kinds[index] == "sliding_attention" and not has_window:
            raise ConfigError("layer_types has sliding_attention, but sliding_window is null")
        slides = kinds[index] == "sliding_attention" if kinds else self.slides(index)
        return self.positive("sliding_window", 4096) if slides and has_window else None

    def slides(self, index: int) -> bool:
        return bool(self.config.get("use_sliding_window")) and index >= self.config.get("max_window_layers", 28)

    def layer_types(self, *known: str) -> list[str]:
        """The config's list, which is empty if it has none."""
        kinds = self.config.get("layer_types") or []
        layers = self.positive("num_hidden_layers")
        if kinds and (len(kinds) != layers or not set(kinds) <= set(known)):
            raise ConfigError(f"layer_types must list {' or '.join(known)} {layers} times")
        return kinds

    @property
    def takes_images(self) -> bool:
        return False

    def vision(self, processor: Mapping[str, Any]) -> VisionConfig:
        """The image encoder of a model that `takes_images`, given the config of its image processor."""
        raise NotImplementedError

    def adapt(self, checkpoint: Checkpoint) -> None:
        """Presents the checkpoint's tensors under the names, and in the shapes, that the layers take."""
        checkpoint.allow(*self.unread)
        sparse = self.model().parts(MoEConfig)
        if sparse:
            experts = sparse[0]
            unstack_experts(
                checkpoint,
                count=experts.num_experts,
                width=experts.width,
                hidden=self.positive("hidden_size"),
                bias=experts.expert_bias,
                interleaved=self.interleaved_experts,
            )

    def mtp_as_stored(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Undoes `adapt` for the tensors of an MTP layer, to export it."""
        return {name if name.startswith("mtp.") else f"model.{name}": tensor for name, tensor in tensors.items()}
