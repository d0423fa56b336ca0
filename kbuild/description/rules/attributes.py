"""What a rule says of an op's attributes. An op with any other attribute is refused, and never guessed at."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kbuild.description.errors import UnsupportedOpError

# What MindSpore's passes, and its users, note on any op. None of it changes what the op computes.
_BOOKKEEPING = frozenset(
    name
    for names in (
        # Names, and what the declared tensors say again.
        "input_names output_names instance_name IsFeatureMapInputList IsFeatureMapOutput dyn_input_sizes pri_format",
        "input_is_dynamic_shape output_is_dynamic_shape is_dynamic_shape is_dynamic_len output_used_num",
        "primitive_function",
        # Where the op runs, and which pass made or saw it.
        "primitive_target cust_aicpu is_AICPU_kernel Akg visited keep_value_node_input is_backend_cast is_backed_cast",
        "cast_type is_load constexpr_prim forbid_reuse_result keep_alive side_effect_mem side_effect_propagate",
        "PROFILING_ITER_END PROFILING_FP_START PROFILING_BP_END",
        # Hints on fusion and memory.
        "fusion stitch parallel_fusion_type enable_auto_inplace recompute recompute_comm_op slice_activation offload",
        "backward_prefetch not_delay_fusion",
        # How a graph was sharded, which is done by the time it is described.
        "in_strategy out_strategy in_layout out_layout strategy gen_strategy strategy_gen_mode self_define_shard",
        "cross_batch skip_redistribution stage segment micro pipeline_end forward_end parameter_micro",
        "grad_scale target_param opposite_rank manual_split parameter strided_slice_flag split_op optimizer_end",
        "micro_interleaved_add_flag interleave_num grad_accu_num td_flag symbols_for_parallel RING_ATTENTION_INDEX",
    )
    for name in names.split()
)


class Attributes(NamedTuple):
    read: frozenset[str]  # the rule acts on these
    ignored: frozenset[str]  # these cannot matter, mostly since the declared shapes and types say the same
    fixed: Mapping[str, object]  # the rule holds for just this value of each

    def check(self, given: Mapping[str, Any]) -> None:
        """Raises `UnsupportedOpError`."""
        for name, value in given.items():
            if name in self.fixed:
                if value != self.fixed[name]:
                    raise UnsupportedOpError(f"is defined only where its {name!r} is {self.fixed[name]}")
            elif not (name in self.read or name in self.ignored or name in _BOOKKEEPING):
                raise UnsupportedOpError(f"has the attribute {name[:80]!r}, which kbuild does not know")
