"""Small configs of the later families, each with the fields of its published models."""

import transformers

SHAPE = {
    "vocab_size": 371,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 3000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 3.0],
    "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
}
_GEMMA = SHAPE | {"head_dim": 16, "sliding_window": 24}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 371}
_SLIDING, _FULL = "sliding_attention", "full_attention"
DELTA_NET = SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", _FULL, "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_SHARED = EXPERTS | {"shared_expert_intermediate_size": 40}
_GROUPED = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
}
_LATENT = SHAPE | _GROUPED | {"num_key_value_heads": 6, "kv_lora_rank": 40, "qk_rope_head_dim": 8}
_LATENT |= {"qk_nope_head_dim": 20, "v_head_dim": 12}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128, "rope_theta": 9000.0}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 0.8}
LATER_FAMILIES = {
    "mistral": lambda: transformers.MistralConfig(**SHAPE, head_dim=16, sliding_window=24),
    "granite": lambda: transformers.GraniteConfig(
        **SHAPE,
        attention_multiplier=0.2,
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        logits_scaling=1.7,
    ),
    "olmo2": lambda: transformers.Olmo2Config(**SHAPE),
    "phi3": lambda: transformers.Phi3Config(**SHAPE, sliding_window=47),
    "phi4-mini": lambda: transformers.Phi3Config(
        **SHAPE | {"hidden_size": 96},
        original_max_position_embeddings=1024,
        rope_parameters=dict(_LONGROPE),
        tie_word_embeddings=True,
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **_GEMMA | {"num_hidden_layers": 4},
        sliding_window_pattern=4,
        query_pre_attn_scalar=20,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma4, per-layer inputs": lambda: transformers.Gemma4TextConfig(
        **_GEMMA4 | {"num_hidden_layers": 4},
        layer_types=[_SLIDING, _FULL] * 2,
        hidden_size_per_layer_input=10,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
    ),
    "gemma4, experts": lambda: transformers.Gemma4TextConfig(
        **_GEMMA4,
        layer_types=[_SLIDING, _FULL],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=24,
    ),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(**DELTA_NET | _SHARED),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(**DELTA_NET),
    "qwen3.5-moe": lambda: transformers.Qwen3_5MoeTextConfig(
        **{key: value for key, value in (DELTA_NET | _SHARED).items() if key != "intermediate_size"}
    ),
    "deepseek-v3": lambda: transformers.DeepseekV3Config(
        **_LATENT, q_lora_rank=28, n_group=4, topk_group=2, rope_parameters=dict(_YARN)
    ),
    "kimi-k2, no query latent": lambda: transformers.DeepseekV3Config(
        **_LATENT, q_lora_rank=None, n_group=1, topk_group=1, n_shared_experts=2, rope_interleave=False
    ),
    "glm-4.5": lambda: transformers.Glm4MoeConfig(
        **SHAPE | _GROUPED, head_dim=16, attention_bias=True, use_qk_norm=True, routed_scaling_factor=2.5
    ),
}
