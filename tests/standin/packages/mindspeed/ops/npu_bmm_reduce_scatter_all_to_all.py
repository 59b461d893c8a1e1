from standin_cann.extension import call, registered


def _allocate(x, weight, _bias, _group_ep, _group_tp, ep, tp, shard_type):
    experts, tokens, hidden = x.shape[0] * ep, x.shape[1] // ep, weight.shape[2]
    return x.new_empty((experts, tokens // tp, hidden) if shard_type else (experts, tokens, hidden // tp))


_operator = registered(
    "mindspeed::npu_bmm_reducescatter_alltoall(Tensor x, Tensor weight, Tensor? bias, str group_ep, "
    "str group_tp, int ep, int tp, int shard_type) -> Tensor",
    _allocate,
    lambda *arguments: call("aclnnBatchMatMulReduceScatterAlltoAll", *arguments),
)


def npu_bmm_reducescatter_alltoall(
    x, weight, group_ep, group_ep_worldsize, group_tp, group_tp_worldsize, *, bias=None, shard_type=0
):
    return _operator(x, weight, bias, group_ep, group_tp, group_ep_worldsize, group_tp_worldsize, shard_type)
