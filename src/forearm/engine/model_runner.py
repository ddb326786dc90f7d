"""Forward passes on one loaded base model, with switchable LoRA adapters."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from forearm.core.errors import InputError
from forearm.engine.attention import (
    ATTENTION_IMPLEMENTATION,
    AttentionBackend,
    KVWriter,
    PrefixKVCache,
    TreeAttention,
)
from forearm.engine.batch_limits import BatchLimits
from forearm.engine.hardware import Hardware, are_cuda_kernels_enabled
from forearm.engine.kernels.fused_norm import fuse_rms_norms
from forearm.engine.kernels.prepacked_linear import get_verified_kernels
from forearm.engine.logits_head import LogitsHead
from forearm.engine.lora import LoRAWeights
from forearm.engine.lora_linear import LoRALinear, is_quantized_linear
from forearm.engine.module_names import get_decoder_name, replace_decoder_prefix
from forearm.engine.prefix_tree import PrefixTree
from forearm.engine.requests import TokenIds
from forearm.engine.sharding import get_decoder_layers, shard_layers, should_shard

logger = logging.getLogger(__name__)

DEFAULT_MAX_MODEL_LEN = 2**20
SELF_TEST_SEQUENCES = [(11, 12, 13, 14, 15, 16), (11, 12, 17, 18, 19, 20)]


class EarlyExit(Exception):
    """Aborts a forward pass whose remaining results are not needed."""


class ModelRunner:
    def __init__(self, model: Any, hardware: Hardware) -> None:
        """Mutate a frozen transformers causal LM, and move it to `hardware.device`."""
        self.model = model
        self.hardware = hardware
        self.device = hardware.device
        self.config = model.config.get_text_config()
        self._decoder = model.get_decoder()
        self.layers = get_decoder_layers(model)
        self.max_model_len: int = (
            getattr(self.config, "max_position_embeddings", None) or DEFAULT_MAX_MODEL_LEN
        )
        self.is_sharded = should_shard(model)

        weight_bytes: int = sum(parameter.nbytes for parameter in model.parameters())
        prepack = self._should_prepack(weight_bytes)
        self._lora_layers = self._replace_linear_layers(prepack=prepack)
        self.lm_head = LogitsHead(model.get_output_embeddings(), self.config)
        self._decoder_name = get_decoder_name(model)
        self._encoder_shapes = self._get_encoder_shapes()
        self.memory_bytes = 2 * weight_bytes if prepack else weight_bytes
        """The memory that the weights and their prepacked copies occupy in this process."""
        if self.is_sharded:
            self.memory_bytes //= torch.distributed.get_world_size()
        self.limits = BatchLimits(self.config, hardware, self.memory_bytes)

        self.gradient_checkpointing = False
        for layer in self.layers:
            layer.forward = partial(self._forward_layer, layer.forward)
        if self.is_sharded:
            shard_layers(self.layers)
        if not getattr(model, "is_quantized", False):  # a quantized model is loaded onto its device
            model.to(self.device)

        self.empty_prefix = PrefixKVCache(0, {})
        """With prefix sharing, it has zero-length tensors, from which `KVCache` takes its shapes."""
        self.supports_prefix_sharing = self._enable_tree_attention()
        if are_cuda_kernels_enabled(self.device) and not self.is_sharded:
            fuse_rms_norms(self._decoder)
        if not self.supports_prefix_sharing:
            logger.info(
                f"Prefix sharing is not supported for model_type={self.config.model_type}. "
                "Falling back to transformers' attention, which is slower."
            )

    def get_lora_shapes(self, frozen_fraction: float = 0.0) -> dict[str, tuple[int, int]]:
        """Return (in_features, out_features) of every module that accepts an adapter.

        The lowest `frozen_fraction` of the decoder layers is excluded, so a backward pass ends above them.
        """
        frozen_layers = list(self.layers)[: int(frozen_fraction * len(self.layers))]
        frozen_modules = {module for layer in frozen_layers for module in layer.modules()}
        return {
            name: (layer.in_features, layer.out_features)
            for name, layer in self._lora_layers.items()
            if layer not in frozen_modules
        }

    def resolve_adapter(self, adapter: LoRAWeights) -> LoRAWeights:
        """Return `adapter` with this model's module names, or raise `InputError` if it does not match.

        It may have been saved from another class of the same checkpoint. Its weights for a vision or audio
        encoder are kept, and have no effect on text.
        """
        shapes = self.get_lora_shapes() | self._encoder_shapes
        resolved_adapter = {}
        for saved_name, (lora_a, lora_b) in adapter.items():
            name = (
                saved_name if saved_name in shapes else replace_decoder_prefix(saved_name, self._decoder_name)
            )
            adapter_shape = (lora_a.shape[1], len(lora_b))
            if shapes.get(name) != adapter_shape:
                raise InputError(
                    f"The adapter does not match its base model: {saved_name} has (in_features, "
                    f"out_features)={adapter_shape} in the adapter, but the model has "
                    f"{shapes.get(name, 'no such linear layer')}. "
                    "Check base_model_name_or_path in adapter_config.json."
                )
            resolved_adapter[name] = (lora_a, lora_b)
        if adapter and resolved_adapter.keys() <= self._encoder_shapes.keys():
            raise InputError(
                f"The adapter has no effect on text: its modules, such as {next(iter(adapter))}, are all "
                "outside the text decoder. Pass the base model instead."
            )
        return resolved_adapter

    @contextmanager
    def activate_adapters(self, adapters: Sequence[LoRAWeights]) -> Iterator[None]:
        """Replace the active adapters with `adapters`, and restore the previous ones on exit.

        With `gradient_checkpointing`, the backward pass must also run inside the context.
        """
        adapters = [self.resolve_adapter(adapter) for adapter in adapters]
        previous_factors = {name: layer.lora_factors for name, layer in self._lora_layers.items()}
        try:
            for name, layer in self._lora_layers.items():
                factors = [adapter[name] for adapter in adapters if name in adapter]
                layer.lora_factors = [
                    (self._cast_factor(lora_a), self._cast_factor(lora_b)) for lora_a, lora_b in factors
                ]
            yield
        finally:
            for name, layer in self._lora_layers.items():
                layer.lora_factors = previous_factors[name]

    def forward(
        self, token_ids: Sequence[int], positions: Tensor, attention_backend: AttentionBackend
    ) -> Tensor:
        """Return the final hidden states, [tokens, hidden_size]. Requires `supports_prefix_sharing`."""
        hidden_states: Tensor = self._decoder(
            input_ids=torch.tensor([token_ids], device=self.device),
            position_ids=positions[None],
            use_cache=False,
            attention_backend=attention_backend,
        )[0]
        return hidden_states[0]

    def forward_tree(
        self, tree: PrefixTree, prefix: PrefixKVCache | None = None, kv_writer: KVWriter | None = None
    ) -> Tensor:
        """Return the final hidden state of every node of `tree`, whose sequences continue `prefix`."""
        backend = TreeAttention(tree, prefix or self.empty_prefix, device=self.device, kv_writer=kv_writer)
        return self.forward(tree.token_ids, backend.positions, backend)

    @torch.no_grad()
    def write_kv_cache(self, tree: PrefixTree, prefix: PrefixKVCache, kv_writer: KVWriter) -> None:
        """Pass every layer's keys and values to `kv_writer`. The rest of the last layer does not run."""
        last_layer_index = max(self.empty_prefix.layers)

        def write_kv(layer_index: int, key: Tensor, value: Tensor) -> None:
            kv_writer(layer_index, key, value)
            if layer_index == last_layer_index and not self.is_sharded:  # FSDP must finish every layer
                raise EarlyExit

        with suppress(EarlyExit):
            self.forward_tree(tree, prefix, write_kv)

    def compute_prefix_cache(self, token_ids: TokenIds) -> PrefixKVCache:
        """Return the keys and values of `token_ids`, or `empty_prefix` if prefix sharing is unsupported."""
        if not token_ids or not self.supports_prefix_sharing:
            return self.empty_prefix
        layers: dict[int, tuple[Tensor, Tensor]] = {}

        def write_kv(layer_index: int, key: Tensor, value: Tensor) -> None:
            layers[layer_index] = (key.contiguous(), value.contiguous())

        self.write_kv_cache(PrefixTree.from_sequences([token_ids]), self.empty_prefix, write_kv)
        return PrefixKVCache(len(token_ids), layers)

    def _should_prepack(self, weight_bytes: int) -> bool:
        """Prepacking copies the weights. Both copies together may occupy at most half of the memory."""
        return (
            self.hardware.is_cpu
            and not self.is_sharded
            and 4 * weight_bytes < self.hardware.memory_bytes
            and bool(get_verified_kernels(self.hardware.dtype))
        )

    def _replace_linear_layers(self, *, prepack: bool) -> dict[str, LoRALinear]:
        """Convert the decoder's linear layers and the LM head to `LoRALinear`, and return the former."""
        decoder_modules = set(self._decoder.modules())
        lm_head = self.model.get_output_embeddings()
        lora_layers = {}
        for name, module in list(self.model.named_modules()):
            is_linear = type(module) is nn.Linear or is_quantized_linear(module)
            if is_linear and (module in decoder_modules or module is lm_head):
                layer = LoRALinear(module, prepack=prepack)
                self.model.set_submodule(name, layer)
                if module is not lm_head:
                    lora_layers[name] = layer
        return lora_layers

    def _get_encoder_shapes(self) -> dict[str, tuple[int, int]]:
        """Return (in_features, out_features) of the linear layers outside the text decoder."""
        decoder_modules = set(self._decoder.modules())
        return {
            name: (module.in_features, module.out_features)
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Linear) and module not in decoder_modules
        }

    def _forward_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)

    @torch.no_grad()
    def _enable_tree_attention(self) -> bool:
        """Switch to tree attention if it reproduces the model's logits, and return whether it does."""
        if _has_unsupported_attention(self.config) or not hasattr(self._decoder, "set_attn_implementation"):
            return False
        input_ids = torch.tensor(SELF_TEST_SEQUENCES, device=self.device)
        if not self.lm_head.matches_model(self.model, input_ids):
            return False
        expected = self.model(input_ids, use_cache=False).logits.float()
        tree = PrefixTree.from_sequences(SELF_TEST_SEQUENCES)
        empty_layers: dict[int, tuple[Tensor, Tensor]] = {}

        def write_kv(layer_index: int, key: Tensor, value: Tensor) -> None:
            empty_layers[layer_index] = (key[:, :0], value[:, :0])

        # transformers has a public setter for the implementation, but no public getter.
        original_implementation = self._decoder.config._attn_implementation
        self._decoder.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        try:
            hidden_states = self.forward_tree(tree, kv_writer=write_kv)
            actual = self.lm_head(hidden_states).float()[torch.tensor(tree.paths)]
            relative_error = (actual - expected).norm() / expected.norm()
        except (TypeError, AttributeError, ValueError, RuntimeError):
            relative_error = torch.inf
        tolerance = 1e-3 if self.hardware.dtype == torch.float32 else 0.1
        if len(empty_layers) == len(self.layers) and relative_error < tolerance:
            self.empty_prefix = PrefixKVCache(0, empty_layers)
            return True
        self._decoder.set_attn_implementation(original_implementation)
        return False

    def _cast_factor(self, factor: Tensor) -> Tensor:
        """A trainable factor is not copied: it remains the float32 tensor that the optimizer updates."""
        return factor if factor.requires_grad else factor.to(self.device, self.hardware.dtype)


def _has_unsupported_attention(config: Any) -> bool:
    """Detect features that a short self-test would miss: they need large attention logits or long inputs."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    rope_parameters = str(getattr(config, "rope_parameters", ""))
    return (
        not layer_types <= {"full_attention", "sliding_attention"}
        or bool(getattr(config, "attn_logit_softcapping", None))
        or "longrope" in rope_parameters
        or "dynamic" in rope_parameters
    )
