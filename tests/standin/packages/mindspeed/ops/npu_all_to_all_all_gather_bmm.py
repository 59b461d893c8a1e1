from standin_cann.extension import call, registered

ACTIVATIONS = ("none", "gelu", "silu", "relu", "fastgelu")


def _allocate(
    x, weight, _bias, _group_ep, _group_tp, ep, tp, shard_type, _activation, _gathers, _has_feature
):
    experts, hidden, n = weight.shape
    tokens = x.shape[1] * ep * (tp if shard_type else 1)
    return tuple(x.new_empty(experts, tokens, columns) for columns in (n, hidden, n))


def _launch(*arguments):
    *inputs, gathers, has_feature, (y, gathered, feature) = arguments
    outputs = y, gathered if gathers else None, feature if has_feature else None
    call("aclnnAlltoAllAllGatherBatchMatMul", *inputs, *outputs)


_operator = registered(
    "mindspeed::npu_alltoall_allgather_bmm(Tensor x, Tensor weight, Tensor? bias, str group_ep, "
    "str group_tp, int ep, int tp, int shard_type, int activation, bool gathers, bool has_feature) "
    "-> (Tensor, Tensor, Tensor)",
    _allocate,
    _launch,
)


def npu_alltoall_allgather_bmm(
    x,
    weight,
    group_ep,
    group_ep_worldsize,
    group_tp,
    group_tp_worldsize,
    *,
    bias=None,
    shard_type=0,
    act_type="None",
    need_allgather_out=False,
    need_activation_feature=False,
):
    groups = group_ep, group_tp, group_ep_worldsize, group_tp_worldsize
    settings = shard_type, ACTIVATIONS.index(act_type.lower()), need_allgather_out, need_activation_feature
    y, gathered, feature = _operator(x, weight, bias, *groups, *settings)
    return y, gathered if need_allgather_out else None, feature if need_activation_feature else None
