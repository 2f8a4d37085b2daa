"""The benchmark itself checks that its contenders agree. This keeps it from rotting unseen."""

import dataclasses
import functools
import os
import time

import pytest

from benchmarks import full_size, gpu, launches, measuring, workloads
from benchmarks.contenders import full_size_in_burnjax, in_burnjax, in_flax
from burnjax import models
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
        "%a = f32[100,8] exp2(%t); %b = f32[100,8] add(%a, %t); %y = f32[10,8] slice(%b)",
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
    fallback = text.replace('matmul"', 'matmul", metadata={op_name="f/wrong_guess/dot"}')
    assert launches.traffic(launches.count(fallback)) == 4 * (32 + 512)


SIZES = {"d_model": 32, "d_ff": 64, "n_heads": 2, "n_layers": 2}
LLAMA = SIZES | {"vocab_size": 64, "n_heads_kv": 1}
TINY = {  # The config's fields, and the input's shape.
    "gpt2-small": (SIZES | {"vocab_size": 64, "dropout": 0}, (2, 8)),
    "bert-base": (SIZES | {"vocab_size": 64, "dropout": 0, "attention_dropout": 0}, (4, 8)),
    "vit-base": (SIZES | {"input_shape": (3, 32, 32)}, (4, 3, 32, 32)),
    "resnet50": ({"depth": 18, "width": 4, "input_shape": (3, 64, 64)}, (8, 3, 64, 64)),
    "llama-lora": (LLAMA, (2, 8)),
}


def tiny(name, precision="float32"):
    workload = gpu.WORKLOADS[name]
    if name == "decoding":
        config = workload.config.replace(**LLAMA, tie_embeddings=False)  # Tied, it repeats a token.
        return full_size.Decoding(name, config, 12, 0, precision)
    fields, shape = TINY[name]
    config = workload.config.replace(**fields)
    return dataclasses.replace(workload, config=config, input_shape=shape, precision=precision)


@pytest.fixture
def transformers_compiles_quickly(monkeypatch):
    """TorchDynamo and AOTAutograd still trace the step, but no C++ is built."""
    torch, _ = map(pytest.importorskip, ["torch", "peft"])
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.usefixtures("transformers_compiles_quickly")
@pytest.mark.parametrize("name", TINY)
def test_transformers_trains_the_same_model(name, tmp_path):
    full_size_in_burnjax.write_weights(workload := tiny(name), tmp_path)
    starts = gpu.starts(name, workload, tmp_path, gpu=False)
    ours, theirs = (
        [float(runner.step()) for _ in range(3)]
        for runner in (starts["burnjax"](), starts["torch-compile"]())
    )
    assert theirs == pytest.approx(ours, rel=1e-4)
    assert ours[2] < ours[0] * (1 - 1e-3)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.usefixtures("transformers_compiles_quickly")
def test_transformers_decodes_the_same_tokens_from_the_same_weights(key, tmp_path):
    sizes = full_size_in_burnjax.write_weights(workload := tiny("decoding"), tmp_path)
    assert sizes[16] > sizes[8] > sizes[4]
    *ours, theirs = gpu.starts("decoding", workload, tmp_path, gpu=False).values()
    for bits, start in zip(full_size.BITS, ours, strict=True):
        models.save_pretrained(full_size.quantized(workload.base(key), bits), tmp_path)
        assert start().step() == theirs().step()


def without_ligers_swiglu(start):
    """Triton's interpreter cannot run that kernel, which calls `.to` on a scalar argument."""
    from liger_kernel import transformers as liger

    apply = liger.apply_liger_kernel_to_llama
    liger.apply_liger_kernel_to_llama = functools.partial(apply, swiglu=False)
    return start()


@pytest.mark.slow
@pytest.mark.release
def test_liger_trains_the_same_model(tmp_path, monkeypatch):
    pytest.importorskip("liger_kernel")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    full_size_in_burnjax.write_weights(workload := tiny("llama-lora"), tmp_path)
    starts = gpu.starts("llama-lora", workload, tmp_path, gpu=False)
    starts["torch-liger"] = functools.partial(without_ligers_swiglu, starts["torch-liger"])
    del starts["torch-compile"]
    results = measuring.take_turns(starts, rounds=0)
    assert results["torch-liger"]["losses"] == pytest.approx(results["burnjax"]["losses"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.release
def test_the_gpu_check_goes_on_without_a_peer_and_reports_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("raise ImportError('No torch here')")
    monkeypatch.syspath_prepend(tmp_path)
    chosen = {name: tiny(name, "bfloat16") for name in ("gpt2-small", "decoding")}
    results = dict(gpu.measure(chosen, rounds=2, timeout=600, gpu=False))
    for name, workload in chosen.items():
        assert not list(gpu.faults(workload, results[name]))
        gpu.report(workload, results[name], gpu.Card(1e9, 1e9))
    printed = capsys.readouterr().out
    assert printed.count("failed:") == printed.count("failed: ImportError: No torch here") == 2
    assert printed.count("%") == 3
    training = results["gpt2-small"]
    assert training["burnjax-deterministic"]["losses"] == training["burnjax"]["losses"]
    training["burnjax-deterministic"]["losses"][0] *= 1.1
    (fault,) = gpu.faults(chosen["gpt2-small"], training)
    assert "burnjax-deterministic's first loss" in fault


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    ("start", "timeout", "error"),
    [
        (functools.partial(time.sleep, 3600), 0, "did not compile in time"),
        (functools.partial(os._exit, 1), None, "terminated abruptly"),
    ],
)
def test_a_contender_that_hangs_or_crashes_has_an_error(start, timeout, error):
    with measuring.Contender("torch", start) as contender:
        contender.wait(timeout)
        measuring.time_in_turn([contender], rounds=1)
    assert error in str(contender.error)


def test_workloads_compile_together_as_far_as_they_fit_the_card():
    names = list(gpu.WORKLOADS)
    assert list(gpu.groups(names, 85e9)) == [names[:4], names[4:]]
    assert list(gpu.groups(names, 24e9)) == [[name] for name in names]
