"""Right kernels pass and wrong ones fail, on goldens that are not plain sums of products."""

import pytest
import torch
import torch.nn.functional as F

import mc2_harness as mc2
from mc2_harness.op_interface.mistakes import OperatorError
from tests.golden import plugin_ops as ops
from tests.golden.verdicts import case_of, verdict

pytestmark = pytest.mark.slow

RIGHT = (ops.AddRmsNorm, ops.LayerNorm, ops.Softmax, ops.SwigluMlp, ops.Quantised, ops.Padded, ops.SumOfData)


def one_element_off(kernel):
    def wrong(*arguments):
        output = kernel(*arguments).clone()
        output[5, 7] *= 1.1
        return output

    return wrong


def norm_over_padding(y, gamma):
    return ops.rms_norm_kernel(F.pad(y, (0, 1)), F.pad(gamma, (0, 1)))[:, :-1]


def layer_norm_without_mean(y, gamma, beta):
    return ops.rms_norm_kernel(y, gamma) + beta


def gate_and_up_swapped(x1, w_in):
    return ops.swiglu_kernel(x1, w_in.roll(w_in.shape[1] // 2, 1))


def truncating_quantiser(y):
    scale = ops.quantise_kernel(y)[1]
    return (y.float() / scale).to(torch.int8), scale


def codes_one_too_high(y):
    codes, scale = ops.quantise_kernel(y)
    return codes.clamp(max=126) + 1, scale


def padded_with(edit):
    def kernel(y):
        outputs = ops.padded_kernel(y)
        edit(outputs)
        return outputs

    return kernel


WRONG = {
    "ignores gamma": (ops.AddRmsNorm, "rms_norm_kernel", lambda y, gamma: ops.rms_norm_kernel(y, gamma**0)),
    "one padded column": (ops.AddRmsNorm, "rms_norm_kernel", norm_over_padding),
    "one element of a norm": (ops.AddRmsNorm, "rms_norm_kernel", one_element_off(ops.rms_norm_kernel)),
    "keeps the mean": (ops.LayerNorm, "layer_norm_kernel", layer_norm_without_mean),
    "one element of a layer norm": (
        ops.LayerNorm,
        "layer_norm_kernel",
        one_element_off(ops.layer_norm_kernel),
    ),
    "a padded softmax": (
        ops.Softmax,
        "softmax_kernel",
        lambda y: ops.softmax_kernel(F.pad(y, (0, 8)))[:, :-8],
    ),
    "one element of a softmax": (ops.Softmax, "softmax_kernel", one_element_off(ops.softmax_kernel)),
    "swaps gate and up": (ops.SwigluMlp, "swiglu_kernel", gate_and_up_swapped),
    "one element of an MLP": (ops.SwigluMlp, "summed_product", one_element_off(ops.summed_product)),
    "truncates its codes": (ops.Quantised, "quantise_kernel", truncating_quantiser),
    "codes one too high": (ops.Quantised, "quantise_kernel", codes_one_too_high),
    "a defined row": (ops.Padded, "padded_kernel", padded_with(lambda out: out["masked"][4].zero_())),
    "a short buffer": (
        ops.Padded,
        "padded_kernel",
        padded_with(lambda out: out.update(buffer=out["buffer"][:-5])),
    ),
    "a wrong count": (ops.Padded, "padded_kernel", padded_with(lambda out: out["count"].add_(1))),
}


@pytest.mark.parametrize("op", RIGHT)
@pytest.mark.parametrize(("dtype", "ranks"), [("fp16", 2), ("bf16", 4)])
def test_a_right_kernel_passes(op, dtype, ranks):
    result = verdict(case_of(op, ranks, dtype=dtype, m=36))
    assert (result.status, result.notes) == ("PASS", []), result.message
    assert 0 < result.margin.rms_units < result.margin.worst_units < 6


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.slow
def test_a_wrong_kernel_fails(name, dtype):
    op, entry, kernel = WRONG[name]
    assert verdict(case_of(op, dtype=dtype), **{entry: kernel}).status == "FAIL"


def test_under_a_standard_the_default_checks_judge_quantised_codes():
    def reversed_codes(y):
        codes, scale = ops.quantise_kernel(y)
        return -codes, scale

    right = verdict(case_of(ops.Quantised), "precision-2.0")
    assert right.status == "PASS"
    assert right.margin.ratios["RMS error"] < 2
    assert verdict(case_of(ops.Quantised), "precision-2.0", quantise_kernel=reversed_codes).status == "FAIL"


def test_a_wrong_chain_with_subnormal_weights_is_a_failure_and_no_error():
    class Tiny(ops.SwigluMlp):
        def inputs(self, rank):
            *others, _ = super().inputs(rank)
            return [*others, mc2.right("w_out", (self.hidden, self.n), "fp16", range=(-0.01, 0.01))]

    assert verdict(case_of(Tiny), swiglu_kernel=gate_and_up_swapped).status == "FAIL"


@pytest.mark.parametrize(("dtype", "status"), [(torch.float32, "PASS"), (torch.float16, "FAIL")])
def test_an_fp32_input_may_not_be_narrowed_to_the_outputs_dtype(dtype, status):
    def inputs(op, rank):
        yield from ops.Summed.inputs(op, rank)
        yield mc2.data("angle", (op.m, op.n), "fp32", range=(0, 100))

    op = operator_with(
        lambda op, x, steps: {
            "out": steps.apply(lambda y, angle: y * angle.cos(), op.summed(x, steps), x.angle)
        },
        lambda x, group: {"out": (summed(x, group) * x.angle.to(dtype).float().cos()).half()},
        inputs,
    )
    assert verdict(case_of(op)).status == status


@pytest.mark.parametrize(("times", "status"), [(1, "PASS"), (0, "FAIL"), (2, "FAIL")])
def test_a_small_bias_after_a_long_second_product_is_seen(times, status):
    def inputs(op, rank):
        yield mc2.left("x1", (8, 512), "bf16")
        yield mc2.right("w_in", (512, 4096), "bf16")
        yield mc2.right("w_out", (2048, 16), "bf16")
        yield mc2.addend("bias", (16,), "bf16")

    def kernel(x, group):
        return {
            "out": ops.summed_product(ops.swiglu_kernel(x.x1, x.w_in), x.w_out, group.hcom) + times * x.bias
        }

    op = operator_with(
        lambda op, x, steps: {"out": steps.add(ops.SwigluMlp.golden(op, x, steps)["out"], x.bias)},
        kernel,
        inputs,
    )
    assert verdict(case_of(op)).status == status


@pytest.mark.parametrize(("shift", "status"), [(0, "PASS"), (1, "FAIL")])
def test_a_tie_may_be_broken_either_way(shift, status):
    def last_of_the_largest(x, group):
        y = summed(x, group)
        return {"best": (y.shape[1] - 1 - y.flip(-1).argmax(-1, keepdim=True) + shift).int()}

    op = operator_with(
        lambda op, x, steps: {
            "best": steps.apply(lambda y: y.argmax(-1, keepdim=True), op.summed(x, steps), out="int32")
        },
        last_of_the_largest,
    )
    result = verdict(case_of(op, m=512, n=8))
    assert result.status == status, result.message


def test_what_a_golden_leaves_out_is_noted():
    def inputs(op, rank):
        return [*ops.Summed.inputs(op, rank), mc2.addend("bias", (op.n,), op.dtype)]

    op = operator_with(
        lambda op, x, steps: {
            "out": steps.masked(steps.add(op.summed(x, steps), x.get("bais")), [True] + [False] * 33)
        },
        lambda x, group: {"out": summed(x, group)},
        inputs,
    )
    assert verdict(case_of(op)).notes == [
        "the golden does not use the input bias, so a kernel that ignores it passes",
        "only 1 of the 34 rows of out are defined and checked",
    ]


def test_a_lost_rank_is_named_behind_a_norm():
    def first_rank_only(x1, x2, hcom):
        return ops.summed_product(x1 * (mc2.process_group(hcom).rank() == 0), x2, hcom)

    result = verdict(case_of(ops.Softmax), summed_product=first_rank_only)
    assert (result.fault, result.message) == (
        "missing-rank",
        "out equals the result without rank 1 (wrong on ranks 0-1)",
    )


def test_a_wrong_element_of_a_masked_output_is_told_by_its_place_in_the_kernels_output():
    kernel = padded_with(lambda out: out["masked"][4, 1].add_(50))
    [element] = verdict(case_of(ops.Padded), padded_kernel=kernel).wrong_outputs[0].worst
    assert element.index == [4, 1]


def operator_with(steps, kernel, inputs=ops.Summed.inputs):
    class Trial(ops.Summed):
        def golden(self, x, steps_of):
            return steps(self, x, steps_of)

        def fused(self, x, kernels, group):
            return kernel(x, group)

    Trial.inputs = inputs
    return Trial


def summed(x, group):
    return ops.summed_product(x.x1, x.x2, group.hcom)


def test_an_output_that_is_all_noise_is_no_pass():
    def golden(op, x, steps):
        y = op.summed(x, steps)
        return {"y": y, "out": steps.apply(lambda y: y + 100 * torch.randn_like(y), y)}

    op = operator_with(golden, lambda x, group: {"y": (y := summed(x, group)), "out": 0 * y})
    result = verdict(case_of(op))
    assert result.status == "ERROR"
    assert result.message.startswith("out cannot be judged")


def test_a_case_with_no_defined_row_is_no_pass():
    op = operator_with(
        lambda op, x, steps: {"out": steps.masked(op.summed(x, steps), [False] * op.m)},
        lambda x, group: {"out": summed(x, group)},
    )
    assert verdict(case_of(op)).message == "the case cannot be judged: no row of any output is defined"


def test_an_output_that_nobody_declared_is_an_error():
    op = operator_with(
        lambda op, x, steps: {"out": op.summed(x, steps)},
        lambda x, group: {"out": (y := summed(x, group)), "spare": y * torch.nan},
    )
    with pytest.raises(OperatorError, match=r"Trial\.fused returns spare, which its golden does not"):
        verdict(case_of(op))


def test_a_term_can_be_both_summed_and_returned():
    def golden(op, x, steps):
        term = steps.matmul(x.x1, x.x2)
        return {"term": term, "twice": steps.add(steps.all_reduce(term), term)}

    def kernel(x, group):
        term = (x.x1.float() @ x.x2.float()).half()
        return {"term": term, "twice": summed(x, group) + term}

    # So large that only a sample of its columns gets the truth.
    result = verdict(case_of(operator_with(golden, kernel), m=4000, k=16))
    assert (result.status, result.method) == ("PASS", "sampled"), result.message


def test_a_golden_that_moves_columns_gets_the_whole_truth():
    op = operator_with(
        lambda op, x, steps: {"out": op.summed(x, steps).map(lambda y: y.flip(-1))},
        lambda x, group: {"out": summed(x, group).flip(-1)},
    )
    result = verdict(case_of(op, m=130))
    assert (result.status, result.method) == ("PASS", "full"), result.message


@pytest.mark.parametrize(("factor", "status"), [(1, "PASS"), (1.05, "FAIL")])
def test_noise_passes_through_a_quantised_matmul(factor, status):
    def inputs(op, rank):
        yield mc2.left("x1", (op.m, op.k), "bf16")
        yield mc2.right("x2", (op.k, op.n), "int8")
        yield mc2.factor("w_scale", (op.n,), "fp32")

    def golden(op, x, steps):
        codes, scale = steps.apply(ops.quantise, x.x1, out=("int8", "fp32"))
        product = steps.quant_matmul(codes, x.x2, "bf16", left_scale=scale, right_scale=x.w_scale)
        return {"out": steps.all_reduce(product)}

    def kernel(x, group):
        codes, scale = ops.quantise_kernel(x.x1)
        return {
            "out": ops.summed(
                codes.float() @ x.x2.float() * scale * x.w_scale * factor, group.hcom
            ).bfloat16()
        }

    result = verdict(case_of(operator_with(golden, kernel, inputs)))
    assert result.status == status, result.message
