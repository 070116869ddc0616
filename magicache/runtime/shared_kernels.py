"""Hand Inductor the kernels that the store has, while it compiles a graph. See Note [Kernel records].

Note [Building while Python goes on]
Inductor starts the C++ compiler for each kernel of a wrapper, and then waits for all of them. We give the wrapper
stand-ins instead, so the compiler works while Python lowers the backward and the next piece, and writes their premises:

    cpp_fused_relu_0 = async_compile.cpp_pybinding(...)    # a CppKernel, until `wait` puts its function there

The backend waits before it returns to Dynamo. So no call meets a stand-in, and a failed build still fails the compile.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from magicache.artifacts import kernel_records
from magicache.artifacts.records import kernel_role
from magicache.capture.graph.artifact import Artifact
from magicache.capture.graph.cpp_kernels import Built, CppKernel
from magicache.capture.graph.wrapper import kernels_in
from magicache.errors import log, raise_if_fatal
from magicache.fingerprint.values import digest
from magicache.replay.graph.cpp_kernels import load_binary
from magicache.runtime import cpu_tests
from magicache.runtime.job import Job
from magicache.store import Store, Variant, blob_id
from magicache.torch_compat.compiler import inductor
from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import Function


class SharedKernels:
    """Supplies stored kernels to the compile of one graph, and stores those that it builds."""

    def __init__(self, store: Store, job: Job, may_go_on: bool, built_before: set[str]) -> None:
        """If it `may_go_on`, Inductor does not wait for the C++ compiler. See Note [Building while Python goes on].

        `built_before` has the kernels of the frame's earlier pieces, which may not be in the store yet.
        """
        self._store, self._job, self._may_go_on, self._built_before = store, job, may_go_on, built_before
        self._wrappers: list[dict[str, Any]] = []  # the globals of those that may have stand-ins
        self._keys: dict[str, str] = {}  # of the kernels that may be shared, by the digest of their source
        self._fetched: dict[str, dict[str, bytes]] = {}  # by key; empty if nobody has built it
        self._reused: set[str] = set()  # digests of sources
        self.passed: dict[str, bytes] = {}  # by role, a blob for each test of the CPU that passed. A graph holds them
        self._loading = 0  # how many modules of Inductor's are being run
        self._is_restoring = False

    @contextlib.contextmanager
    def supplying(self, built: Built) -> Iterator[None]:
        """Supply stored kernels to Inductor in this block, and add each C++ kernel that it uses to `built`."""
        hooks = {
            "torch._inductor.codecache:PyCodeCache.load_by_key_path": self._on_module,
            "torch._inductor.async_compile:AsyncCompile.triton": self._on_triton_kernel,
            "torch._inductor.cpu_vec_isa:VecISA.check_build": self._on_test,
        }
        with patched(hooks), inductor.intercepting_builds(functools.partial(self._on_cpp_kernel, built)):
            yield

    def wait(self) -> None:
        """Wait for the C++ compiler, and put each kernel's function in place of its stand-in."""
        for scope in self._wrappers:
            scope |= {name: value.function() for name, value in scope.items() if type(value) is CppKernel}

    def count(self, built: Built, artifact: Artifact) -> None:
        """Count each kernel of the graph as reused or as built."""
        for source in {*built, *map(digest, artifact.tuners)}:
            self._job.count("kernels", is_reused=source in self._reused or source in self._built_before)
        self._built_before.update(built)

    def publish(self, graph: Variant, built: Built, artifact: Artifact) -> None:
        """Store the kernels that this compile built, and the tests of the CPU that it ran and passed."""
        for source in built.keys() & self._keys.keys() - self._reused:
            contents = {kernel_records.BINARY: built[source].binary()}
            kernel_records.publish(self._store, graph, self._keys[source], contents)
        for key in map(bytes.decode, self.passed.values()):
            if not self._fetched.get(key):
                kernel_records.publish(self._store, graph, key, {"passed": key.encode()})
        for source, (tuner, cache) in artifact.tuners.items():
            if digest(source) not in self._reused:
                kernel_records.publish_triton(self._store, graph, source, tuner, False, cache)

    @contextlib.contextmanager
    def _or_else_built(self) -> Iterator[None]:
        """Swallow a failure to use a stored kernel, so that Inductor builds the kernel as usual."""
        try:
            with self._job.watch.paused():
                yield
        except Exception as error:
            raise_if_fatal(error)
            log.debug("a stored kernel is not used", exc_info=True)

    @functools.cached_property
    def _toolchain(self) -> str:
        return kernel_records.toolchain(inductor.cpp_command())

    def _on_module(
        self, load: Callable[..., Any], cls: type, key: str, path: str, *args: object, **kwargs: object
    ) -> Any:
        """Fetch all the kernels that a wrapper names together, before it asks for the first."""
        with self._or_else_built(), open(path, encoding="utf-8") as file:
            cpp, triton = kernels_in(file.read())
            self._keys |= {source: digest(source, self._toolchain) for source in cpp}
            self._keys |= {digest(source): found for source in triton if (found := kernel_records.triton_key(source))}
            self._fetch(list(self._keys.values()))
        self._loading += 1
        try:
            module = load(cls, key, path, *args, **kwargs)
        finally:
            self._loading -= 1
        self._wrappers.append(vars(module))
        return module

    def _on_test(self, run: Function, instructions: object, code: str) -> bool:
        """Skip Inductor's test of a set of vector instructions if the store says that it passed.

        See Note [Tests of the CPU].
        """
        key = ""
        with self._or_else_built():
            key = cpu_tests.key_of(instructions, code)
            cpu_tests.wait_for_build(key)
            self._fetch([key])
        has_passed = bool(self._fetched.get(key)) or run(instructions, code)
        if key and has_passed:
            self.passed[kernel_role(key)] = key.encode()
        return has_passed

    def _fetch(self, keys: list[str]) -> None:
        if new := [key for key in keys if key not in self._fetched]:
            stored = self._store.fetch(new) if self._job.may_reuse else {}
            self._fetched |= {key: {} for key in new} | stored

    def _on_cpp_kernel(self, built: Built, code: object, build: inductor.StartBuild) -> Callable[[], Any]:
        """Load a kernel from the store, or start its build. Return the function by which Inductor waits for it."""
        source = digest(code)
        kernel = built[source] = self._stored_cpp_kernel(source) or CppKernel(build())
        is_global_of_a_wrapper = self._loading and source in self._keys
        return (lambda: kernel) if self._may_go_on and is_global_of_a_wrapper else kernel.function

    def _stored_cpp_kernel(self, source: str) -> CppKernel | None:
        with self._or_else_built():
            if binary := self._fetched.get(self._keys.get(source, ""), {}).get(kernel_records.BINARY):
                function = load_binary(blob_id(binary), lambda: binary, inductor.CPP_ENTRY_POINT)
                self._reused.add(source)
                return CppKernel(lambda: function, binary)
        return None

    def _on_triton_kernel(
        self, build: Function, compiler: object, name: str, source: str, *args: object, **kwargs: object
    ) -> Any:
        from magicache.artifacts import triton_tuners

        with self._or_else_built():
            if not self._is_restoring and (key := kernel_records.triton_key(source)):
                if inductor.is_generating_code() and not self._loading and self._store.settings.remote:
                    return None  # a head start for Inductor's workers, which would cost a request for each kernel
                self._fetch([key])
                if contents := self._fetched[key]:
                    triton_tuners.restore_files(kernel_records.triton_files(contents), kernel_records.gpu_of(source))
                    self._reused.add(digest(source))
                    self._is_restoring = True
                    try:
                        return triton_tuners.new_tuner(name, source, contents.get(kernel_records.CHOICE, b""))
                    finally:
                        self._is_restoring = False
        return build(compiler, name, source, *args, **kwargs)
