import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recurl
from recurl.kernels import dense, scan
from recurl.kernels.jit import kernel
from recurl.kernels.matmul import DEPTH_BLOCK, Packed, multiply
from recurl.kernels.recurrent import Layer
from recurl.kernels.simd import LANES

sizes = st.sampled_from([1, 2, 3, 7, 16, 63, 64, 65, 129, 300])


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def python(code, cwd=None, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@given(sizes, sizes, sizes, st.sampled_from("CF"), st.sampled_from("CF"))
def test_products_equal_float64(M, K, N, x_order, matrix_order):
    x, matrix, bias = floats(M, K).copy(x_order), floats(K, N).copy(matrix_order), floats(N)
    np.testing.assert_allclose(Packed(matrix, bias)(x), x.astype(float) @ matrix + bias, atol=3e-4)


@pytest.mark.parametrize("panels", [1, 2, 3, 4])
def test_a_row_of_a_product_is_the_same_in_every_tile(panels):
    K, N = DEPTH_BLOCK + 5, panels * LANES - 3
    x, packed = floats(7, K), Packed(floats(K, N), floats(N))
    alone = np.concatenate([packed(row[None]) for row in x])
    for rows in range(2, 8):
        np.testing.assert_array_equal(packed(x[:rows]), alone[:rows])


@given(sizes, sizes, sizes)
def test_a_product_touches_nothing_around_its_arrays(M, K, N):
    matrix, out = (
        np.full((K + 2, N + 2), np.nan, np.float32),
        np.full((M + 2, N + 2), 7, np.float32),
    )
    matrix[1:-1, 1:-1] = 1
    packed = Packed(matrix[1:-1, 1:-1])
    multiply(np.ones((M, K), np.float32), 0, packed.panels, packed.bias, out, 1, M, False)
    assert np.isfinite(packed.panels).all()
    assert (out[1:-1, :N] == K).all()
    out[1:-1, :N] = 7
    assert (out == 7).all()


def gru():
    return Layer("GRU", floats(12, 3), floats(12, 4))


def tape():
    return gru().forward(floats(5, 2, 3), np.zeros((5, 2), bool), floats(2, 4), floats(2, 4))[2]


@pytest.mark.parametrize(
    "call",
    [
        lambda: Packed(floats(3, 4))(floats(2, 5)),
        lambda: Packed(floats(3, 4), floats(3)),
        lambda: Packed(np.zeros((3, 4))),
        lambda: multiply(
            floats(2, 3), 1, Packed(floats(3, 4)).panels, floats(4), floats(2, 4), 0, 2, False
        ),
        lambda: Layer("LSTM", floats(12, 3), floats(12, 4)),
        lambda: gru().forward(floats(5, 2, 3), np.zeros((4, 2), bool), floats(2, 4), floats(2, 4)),
        lambda: gru().forward(floats(5, 2, 3), np.zeros((5, 2), bool), floats(1, 4), floats(2, 4)),
        lambda: gru().backward(floats(5, 2, 3), tape(), floats(5, 2, 3), floats(2, 4), (True,) * 7),
        lambda: gru().backward(floats(6, 2, 3), tape(), floats(6, 2, 4), floats(2, 4), (True,) * 7),
        lambda: gru().forward(floats(5, 2, 4), np.zeros((5, 2), bool), floats(2, 4), floats(2, 4)),
        lambda: gru().stepper(floats(2, 4))(floats(3, 3), np.zeros(3, bool), floats(3, 4)),
        lambda: dense.forward(floats(5, 3), floats(1, 4), floats(1), False),
        lambda: dense.through_relu(floats(5, 3), floats(4, 3)),
        lambda: dense.weight_gradients(floats(5, 3), floats(4, 3)),
        lambda: scan.discounted_sum(floats(3, 2), floats(2, 2)),
    ],
)
def test_arrays_that_do_not_fit_are_refused(call):
    with pytest.raises((ValueError, TypeError)):
        call()


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_the_result_does_not_depend_on_the_thread_count(name):
    core, x = getattr(recurl.cores, name)(64, 128), torch.randn(140, 7, 64, requires_grad=True)
    first, results = torch.rand(140, 7) < 0.1, []
    for count in (1, 3):
        torch.set_num_threads(count)
        outputs, _ = core.unroll(x, core.initial_state(7), first)
        results.append([outputs, *torch.autograd.grad(outputs.sum(), [x, *core.parameters()])])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_error_on_another_thread_reaches_the_caller():
    torch.set_num_threads(2)
    packed = Packed(floats(300, 300))
    packed.bias = floats(400)
    with pytest.raises(RuntimeError, match="_apply failed"):
        packed(floats(200, 300))


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    code = """
import os, signal, numpy as np, torch
from recurl import kernels
torch.set_num_threads(2)
ones = np.ones((300, 300), np.float32)
torch.ones(1000, 1000).sum()
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    signal.alarm(20)
    os._exit(int(kernels.matmul.Packed(ones)(ones).min() != 300))
"""
    assert python(code) == "0\n"


def test_faded_gradients_become_zero_not_denormal():
    core, x = (
        recurl.cores.GRU.from_torch(torch.nn.GRU(4, 8)),
        torch.randn(600, 1, 4, requires_grad=True),
    )
    core.unroll(x, core.initial_state(1), torch.zeros(600, 1))[0][-1].sum().backward()
    size = x.grad.abs()
    assert size[0].max() == 0
    assert size[size > 0].min() > torch.finfo().tiny


def test_a_narrower_cpu_with_nowhere_to_cache(tmp_path):
    """Files stand where the cache folders would go, which stops root too."""
    package = tmp_path / "recurl"
    shutil.copytree(
        Path(recurl.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    blocker = package / "kernels" / "__pycache__"
    blocker.touch()
    code = (
        "import recurl; from recurl.kernels.simd import LANES; core = recurl.cores.LSTM(5, 37, 2);"
        "recurl.check_core(core); print(LANES, core.backend, recurl.__file__)"
    )
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker / "x"))
    output = python(code, tmp_path, NUMBA_CPU_NAME="generic", **homes)
    assert output.startswith(f"16 compiled kernels {package}")


def test_the_cache_is_used_and_mends_itself(tmp_path):
    code = (
        "from recurl.kernels import scan; import numpy as np; ones = np.ones((2, 1), np.float32);"
        "print(scan.discounted_sum(ones, ones)[0, 0], len(scan._accumulate.stats.cache_hits))"
    )
    outputs = [python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    for file in tmp_path.rglob("*.nb?"):
        file.write_bytes(b"cut short")
    outputs += [python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert outputs == ["2.0 0\n", "2.0 1\n"] * 2


@pytest.mark.parametrize("was_enabled", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_was(was_enabled):
    gc.enable() if was_enabled else gc.disable()
    try:
        with pytest.raises(Exception, match="nopython"):
            kernel("void()")(lambda: object())
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_training_without_numba():
    code = (
        "import sys; sys.modules['numba'] = None; import recurl;"
        "print(recurl.PPO('recurl/Counter-v0').learn(100).backend)"
    )
    assert "compiled" not in python(code)
    assert "compiled kernels" in recurl.PPO("recurl/Counter-v0").backend
