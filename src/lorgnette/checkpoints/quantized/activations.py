"""The tensors that tell a GPU how to round activations, and keys and values, to 8 or 4 bits.

The weights mean the same without them, so they are not applied. A scheme that passes over them
says so in its description.
"""

ACTIVATION_KEYS = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "act_scale",
    "activation_scale",
    "activation_global_scale_bits",
    "output_scale",
    "output_zero_point",
    "prob_scale",
    "prob_output_scale",
    "q_scale",
    "q_zero_point",
    "k_scale",
    "k_zero_point",
    "v_scale",
    "v_zero_point",
    "kv_scale",
)
UNAPPLIED_NOTE = "its rounding of activations and of the KV cache, if any, is not applied"
