import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import recurl
from recurl import RecurlError
from recurl.networks.layers import MLP
from recurl.ops import cpu, network
from recurl.ops.cpu import matmul, rowwise, threads
from recurl.ops.cpu.simd import LANES

sizes = st.sampled_from([1, 2, 3, 7, 16, 63, 64, 65, 129, 300])


def python(code, cwd=None, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@torch.no_grad()
def by_kernel(layer, x, is_packed=True):
    compiled = network.compile(lambda m, p, at: p.output("y", p.module(m, at)), [layer], x)
    return cpu.network.forward(compiled.layout, [*compiled.weights, x], None, int(is_packed))[0][0]


@given(sizes, sizes, sizes, st.booleans())
def test_products_equal_float64(M, K, N, is_packed):
    layer, x = nn.Linear(K, N), torch.randn(M, K)
    found = by_kernel(layer, x, is_packed)
    torch.testing.assert_close(found, layer.double()(x.double()).float(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("vectors", [1, 2, 3, 4, 7])
def test_a_row_of_a_product_is_the_same_in_every_tile(vectors):
    layer = nn.Linear(matmul.DEPTH_BLOCK + 5, vectors * LANES - 3)
    x = torch.randn(15, layer.in_features)
    alone = torch.cat([by_kernel(layer, row[None]) for row in x])
    for rows in range(2, 16):
        assert torch.equal(by_kernel(layer, x[:rows]), alone[:rows])


def test_sparse_rows_give_the_bits_that_they_give_among_dense_ones():
    layer = nn.Linear(matmul.SPARSE_DEPTH + 3, 3 * LANES - 1)
    x = torch.randn(4, layer.in_features)
    x[:3] *= torch.rand_like(x[:3]) < 0.01
    x[0, -1] = 2
    assert torch.equal(by_kernel(layer, x[:3]), by_kernel(layer, x)[:3])
    with torch.no_grad():
        layer.weight[:, (x[:3] == 0).all(0)] = torch.nan  # which shows that they are not read
    assert by_kernel(layer, x[:3]).isfinite().all()


@given(sizes, sizes, sizes)
def test_a_product_writes_only_its_own_vectors(M, K, N):
    width = -(-N // LANES) * LANES
    a, b, c = torch.ones(M, K), torch.ones(K, width), torch.full((M + 2, width + 2), 7.0)
    product = matmul.Product(a.data_ptr(), K, 1, b.data_ptr(), width, LANES, c[1, 1:].data_ptr())
    product.c_row = width + 2
    matmul.multiply(product, M, K, N)
    assert (c[1:-1, 1:-1] == K).all()
    c[1:-1, 1:-1] = 7
    assert (c == 7).all()


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.zeros(5, 2, 4)},
        {"x": torch.zeros(5, 2, 3).double()},
        {"state": {"h": torch.zeros(1, 1, 4)}},
        {"initial": {"h": torch.zeros(2, 1, 5)}},
        {"first": torch.zeros(4, 2, dtype=torch.bool)},
        {"first": torch.zeros(5, 2)},
        {"first": None},
    ],
)
def test_tensors_that_do_not_fit_are_refused(change):
    core, x = recurl.cores.GRU(3, 4), torch.zeros(5, 2, 3)
    compiled = network.compile(lambda m, p, at: p.output("y", p.module(m, at)), [core], x)
    state = core.initial_state(2)
    given = {"x": x, "state": state, "initial": state, "first": x[..., 0].bool()}
    assert compiled(**given)[0]["y"].shape == (5, 2, 4)
    with pytest.raises(RecurlError, match="do not fit"):
        compiled(**given | change)


def test_weights_that_do_not_fit_are_left_to_pytorch():
    mlp = MLP(3, [4], 2)
    mlp[2] = nn.Linear(5, 2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        mlp(torch.zeros(40, 3))


@pytest.mark.parametrize("sums", [torch.zeros(2, 3).T, torch.zeros(3, 2).double()])
def test_a_kernel_refuses_another_layout_or_dtype(sums):
    with pytest.raises(TypeError, match="contiguous float32"):
        rowwise.discounted_sum(sums, torch.zeros(3, 2), 3, 2)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LRU", "Transformer", "Delta"])
def test_the_result_does_not_depend_on_the_thread_count(name):
    core, x = getattr(recurl.cores, name)(64, 128), torch.randn(140, 7, 64, requires_grad=True)
    first, results = torch.rand(140, 7) < 0.1, []
    for count in (1, 3):
        torch.set_num_threads(count)
        outputs, _ = core.unroll(x, core.initial_state(7), first)
        results.append([outputs, *torch.autograd.grad(outputs.sum(), [x, *core.parameters()])])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("idle", [1, 7, 15])
@pytest.mark.parametrize("steps", [1, 90])
def test_products_that_are_cut_for_idle_threads_give_the_same(idle, steps):
    core, x = recurl.cores.LSTM(70, 300), torch.randn(steps, 3, 70, requires_grad=True)
    torch.set_num_threads(1)

    def results():
        outputs, _ = core.unroll(x, core.initial_state(3), torch.zeros(steps, 3))
        return [outputs, *torch.autograd.grad(outputs.sum(), [x, *core.parameters()])]

    whole = results()
    threads.board[:] = [idle] + [0] * (len(threads.board) - 1)
    try:
        torch.testing.assert_close(results(), whole, rtol=0, atol=0)
        assert any(threads.board[1:])  # something was posted
    finally:
        threads.board[0] = 0


@pytest.mark.slow
def test_a_child_forked_before_recurl_was_imported_does_not_wait_for_its_parents_threads():
    code = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(1000, 1000).sum()
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    signal.alarm(280)  # time enough to compile the kernels
    import recurl
    recurl.PPO("CartPole-v1", hidden_size=256, num_envs=32, epochs=1).learn(1)
    os._exit(0)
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


@pytest.fixture
def package(tmp_path):
    """A copy of recurl with no compiled kernels."""
    source, ignored = Path(recurl.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "recurl", ignore=ignored)


@pytest.mark.slow
def test_a_narrower_cpu_with_nowhere_to_cache(package):
    """Files stand where the cache folders would go, which stops root too."""
    blocker = package / "ops" / "cpu" / "__pycache__"
    blocker.touch()
    code = (
        "import recurl; from recurl.ops.cpu.matmul import AREA; core = recurl.cores.LSTM(5, 37, 2);"
        "recurl.check_core(core); print(AREA, core.backend, recurl.__file__)"
    )
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker / "x"))
    output = python(code, package.parent, NUMBA_CPU_NAME="generic", **homes)
    assert output.startswith(f"6 compiled kernels {package}")


@pytest.mark.slow
def test_the_cache_is_used_mends_itself_and_follows_any_change_of_the_source(package):
    code = (
        "import sys, torch; from recurl.ops.cpu.rowwise import standardize as kernel;"
        "x, z = torch.full((1,), 7.0), torch.empty(1); kernel(x, 1, 1, x * 0, x / 7, z);"
        "print(round(z.item(), 3), 'recurl.ops.cpu.compiler' in sys.modules)"
    )

    def run():
        return python(code, package.parent, NUMBA_CACHE_DIR=str(package / "cache")).split()

    assert run() == ["5.2", "True"]
    (file,) = (package / "cache").rglob("*.kernels")
    file.write_bytes(file.read_bytes()[:-9])
    assert [run(), run()] == [["5.2", "True"], ["5.2", "False"]]
    helpers = package / "ops" / "cpu" / "simd.py"
    helpers.write_text(helpers.read_text().replace('"fmuladd", a, b, c', '"fmuladd", b, b, c'))
    assert run() == ["9.0", "True"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "environment"),
    [("import sys; sys.modules['llvmlite'] = None;", {}), ("", {"NUMBA_DISABLE_JIT": "1"})],
)
def test_training_without_a_compiler(code, environment):
    code += "import recurl; print(recurl.PPO('recurl/Counter-v0').learn(100).backend)"
    assert "core on cpu: PyTorch operators" in python(code, **environment)
    assert "core on cpu: compiled kernels" in recurl.PPO("recurl/Counter-v0").backend


@pytest.mark.slow
def test_training_imports_no_more_than_it_uses():
    code = (
        "import sys, recurl; [cls('CartPole-v1', num_envs=2, workers=0).learn(1)"
        " for cls in (recurl.PPO, recurl.A2C)]; print({'numba', 'sympy'} & sys.modules.keys())"
    )
    assert python(code) == "set()\n"
