"""The benchmark itself checks that its contenders agree. This keeps it from rotting unseen."""

import pytest

from benchmarks import launches, measuring, workloads
from benchmarks.contenders import in_burnjax, in_flax
from tests.helpers import drawn


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "error"), [("float32", 1.001), ("bfloat16", 1.03)])
def test_flax_trains_the_same_model_and_another_would_be_noticed(key, precision, error):
    workload = workloads.gpt(batch=2, tokens=4, vocabulary=5, width=4)
    model = drawn(lambda: workload.init(key))
    model = model.map(lambda id, x: {"gamma": x**0, "beta": x * 0}.get(id.split(".")[-1], x))
    runners = {"burnjax": in_burnjax, "flax": in_flax}
    runners = {
        name: each.start(model, workload.batch(), precision) for name, each in runners.items()
    }
    results = {name: {"losses": [run.step(), run.step()]} for name, run in runners.items()}
    measuring.check_same_losses(results, precision)
    results["flax"]["losses"][0] *= error
    with pytest.raises(AssertionError, match="flax is another model"):
        measuring.check_same_losses(results, precision)


def test_operations_are_counted_through_loops(key):
    workload = workloads.lstm(batch=2, steps=3, width=4)
    operations = measuring.nominal_operations(
        drawn(lambda: workload.init(key)), workload.batch()[0]
    )
    assert operations == 3 * 2 * (2 * 3 * 2 * (8 * 16) + 2 * 4 * 10)


def hlo(**computations):
    """The last is the entry. Each is its instructions, with semicolons between them."""
    *_, entry = computations
    return "".join(
        f"{'ENTRY ' * (name == entry)}%{name} () -> () {{\n  {body.replace('; ', chr(10))}\n}}\n"
        for name, body in computations.items()
    )


TABLE = "%t = f32[100,8]{1,0} parameter(0); %i = s32[5,1] parameter(1); %u = f32[5,8] parameter(2)"
FUSIONS = {
    "an operand is read once": ("%y = f32[100,8] add(%t, %t)", 3200 + 3200),
    "types have their sizes": (
        "%a = bf16[5,8] convert(%u); %b = pred[5,8] compare(%u, %u); %c = s4[5,8] convert(%u); "
        "ROOT %y = (bf16[5,8], pred[5,8], /*index=2*/s4[5,8]{1,0:E(4)}) tuple(%a, %b, %c)",
        160 + 80 + 40 + 20,
    ),
    "a reduction reads all": ("%y = f32[100] reduce(%t), to_apply=%sum", 3200 + 400),
    "a broadcast reads once": ("%y = f32[9,5,8] broadcast(%u)", 160 + 1440),
    "a slice, by two paths": (
        "%a = f32[100,8] negate(%t); %b = f32[100,8] add(%a, %t); %y = f32[10,8] slice(%b)",
        320 + 320,
    ),
    "two slices": (
        "%a = f32[10,8] slice(%t); %b = f32[10,8] slice(%t); %y = f32[10,8] add(%a, %b)",
        640 + 320,
    ),
    "a slice of what is read whole": (
        "%a = f32[1,8] slice(%t); %b = f32[100,8] broadcast(%a); %y = f32[100,8] add(%t, %b)",
        3200 + 3200,
    ),
    "a gather": ("%a = bf16[100,8] convert(%t); %y = bf16[5,8] gather(%a, %i)", 160 + 20 + 80),
    "an update in place": (
        "%a = f32[100,8] dynamic-update-slice(%t, %u, %i); %y = f32[800] bitcast(%a)",
        160 + 20 + 160,
    ),
    "a scatter in place": ("%y = f32[100,8] scatter(%t, %i, %u)", 160 + 20 + 160 + 160),
}


@pytest.mark.parametrize("case", FUSIONS)
def test_a_fusion_moves_only_the_parts_that_it_touches(case):
    body, expected = FUSIONS[case]
    call = '%y = f32[] fusion(%t, %i, %u), kind=kLoop, calls=%fused, metadata={op_name="f(x)/add"}'
    text = hlo(fused=f"{TABLE}; {body}", main=f"{TABLE}; {call}")
    assert launches.count(text) == {("fusion", "f(x)/add", expected): 1}


def test_traffic_is_counted_through_loops_and_branches():
    text = hlo(
        cheap="%x = f32[2] parameter(0); %a = f32[2] copy(%x); %b = f32[2] copy(%a)",
        dear="%x = bf16[4,4] parameter(0); %y = (f32[4,4], s8[4096]) custom-call(%x, %x), "
        'custom_call_target="__cublas$lt$matmul"',
        body="%x = (f32[64]) parameter(0); %a = f32[64] get-tuple-element(%x), index=0; "
        "%b = f32[8,8] bitcast(%a); %c = f32[] conditional(%b), branch_computations={%cheap, %dear}"
        '; %d = f32[8,8] custom-call(%b), custom_call_target="triton_kernel_call_ffi", '
        'output_to_operand_aliasing={{}: (0, {})}, metadata={op_name="loss"}; '
        "ROOT %y = (f32[8,8]) tuple(%d)",
        main="%x = (f32[64]) parameter(0); %a = (f32[64]) while(%x), condition=%cheap, body=%body, "
        'backend_config={"known_trip_count":{"n":"3"}}; '
        "%b = (f32[64]) while(%a), condition=%cheap, body=%body",
    )
    counted = launches.count(text)
    assert counted == {
        ("__cublas$lt$matmul", "", 32 + 64): 4,
        ("triton_kernel_call_ffi", "loss", 256 + 256): 4,
    }
    assert launches.traffic(counted) == 4 * (96 + 512)
