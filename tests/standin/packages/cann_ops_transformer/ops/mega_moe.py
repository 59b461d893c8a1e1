import json

import torch
import torch_npu
from standin_cann.extension import call
from standin_cann.process import log_call

NZ_FORMATS = (29, 50)


class SymmBuffer:
    def __init__(self, group, settings):
        self.group, self.settings = group, settings

    def destroy(self):
        log_call("SymmBuffer.destroy", {})
        self.group = "destroyed"


def get_symm_buffer_for_mega_moe(
    group,
    num_experts,
    num_max_tokens_per_rank,
    num_topk,
    hidden,
    intermediate_hidden,
    *,
    max_recv_token_num=0,
    dispatch_quant_mode=0,
    dispatch_quant_out_dtype=None,
    combine_quant_mode=0,
    comm_alg="",
    topk_weights_type=0,
):
    """It takes a process group, and only looks up a communicator that exists."""
    name = group._get_backend(torch.device("npu")).get_hccl_comm_name(torch.distributed.get_rank(), False)
    if not name:
        raise RuntimeError("the group has no communicator yet")
    if max_recv_token_num or comm_alg or topk_weights_type:
        raise RuntimeError("the stand-in does not implement this keyword")
    settings = {
        "experts": num_experts,
        "room": num_max_tokens_per_rank,
        "top_k": num_topk,
        "hidden": hidden,
        "inner": intermediate_hidden,
        "quant_mode": dispatch_quant_mode,
        "codes": str(dispatch_quant_out_dtype).removeprefix("torch."),
        "combine_mode": combine_quant_mode,
    }
    log_call("get_symm_buffer_for_mega_moe", settings)
    return SymmBuffer(name, settings)


def mega_moe(
    x,
    topk_ids,
    topk_weights,
    l1_weights,
    l2_weights,
    sym_buffer,
    *,
    l1_weights_sf=None,
    l2_weights_sf=None,
    l1_bias=None,
    l2_bias=None,
    x_active_mask=None,
    activation="swiglu",
    activation_clamp=None,
    activation_params=None,
    weight1_type=None,
    weight2_type=None,
    shared_l1_weights=None,
    shared_l2_weights=None,
    shared_l1_weights_sf=None,
    shared_l2_weights_sf=None,
    shared_l1_bias=None,
    shared_l2_bias=None,
):
    """The C arguments are not published, so the stand-in has its own. No graph can hold the call."""
    weights = [l1_weights, l2_weights, shared_l1_weights, shared_l2_weights]
    others = [l1_weights_sf, l2_weights_sf, shared_l1_weights_sf, shared_l2_weights_sf, l1_bias, l2_bias]
    for tensors in filter(None, weights + others):
        if not isinstance(tensors, list) or not all(each.is_contiguous() for each in tensors):
            raise RuntimeError("weights, scales and biases must be lists of contiguous tensors")
    if shared_l1_bias or shared_l2_bias:
        raise RuntimeError("shared experts take no bias")
    settings = sym_buffer.settings | {
        "activation": activation,
        "clamp": activation_clamp,
        "parameters": activation_params or {},
        "weight_types": [weight1_type, weight2_type],
        "is_nz": [torch_npu.get_npu_format(each) in NZ_FORMATS for each in (*l1_weights, *l2_weights)],
    }
    y = torch.empty_like(x)
    counts = topk_ids.new_empty(settings["experts"] // torch.distributed.get_world_size())
    lists = [*weights, *others, x_active_mask]
    call("aclnnMegaMoe", x, topk_ids, topk_weights, *lists, sym_buffer.group, json.dumps(settings), y, counts)
    return y, counts
