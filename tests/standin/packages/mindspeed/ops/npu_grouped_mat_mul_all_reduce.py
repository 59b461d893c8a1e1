from standin_cann.extension import call


def npu_grouped_mat_mul_all_reduce(
    x, weight, hcomm, *, bias=None, group_list=None, split_item=0, reduce_op="sum", comm_turn=0
):
    """It calls its extension directly, so no graph can hold it."""
    if split_item >= 2:
        y = [x[0].new_empty(sum(len(each) for each in x), weight[0].shape[-1])]
    elif split_item == 1:
        ends = group_list or [0]
        rows = [max(end - start, 0) for start, end in zip([0, *ends], ends, strict=False)]
        y = [x[0].new_empty(m, w.shape[-1]) for m, w in zip(rows, weight, strict=False)]
    else:
        y = [each.new_empty(*each.shape[:-1], w.shape[-1]) for each, w in zip(x, weight, strict=False)]
    settings = split_item, hcomm, reduce_op, comm_turn, 1
    call("aclnnGroupedMatMulAllReduce", x, weight, bias, group_list, *settings, y)
    return y
