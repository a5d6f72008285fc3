"""From LLVM's instructions to machine code, with each instruction optimised and emitted once.

Numba optimises every function three times and emits it, and then does most of that again within
each of its callers. Here a helper stays as it was written until it is part of a kernel. A kernel is
optimised once, and other kernels call its machine code by name.
"""

from typing import NamedTuple

import llvmlite.binding as llvm
import numba
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen


class Code(NamedTuple):
    """One function, compiled."""

    machine: bytes
    bitcode: bytes
    is_portable: bool  # it holds no address, and so another process can use it


Codes = dict[str, Code]  # by symbol, which differs wherever the code does. Callees come first
_loaded: set[str] = set()


class Helper(JITCodeLibrary):  # type: ignore[misc]
    """A function with no machine code of its own. `codes` has all the kernels that it needs."""

    _final_module: llvm.ModuleRef

    def __init__(self, codegen: JITCPUCodegen, name: str) -> None:
        super().__init__(codegen, name)
        self.codes: Codes = {}

    def add_llvm_module(self, module: llvm.ModuleRef) -> None:
        self._final_module.link_in(module)

    def finalize(self) -> None:
        for library in dict.fromkeys(self._linking_libraries):
            if isinstance(library, Helper):
                self.codes |= library.codes
            if not isinstance(library, Library):
                module = JITCodeLibrary._get_module_for_linking(library)
                self._final_module.link_in(module, preserve=True)
        self._finalized = True

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        """For a caller that Numba compiles in its own way, and which needs every instruction."""
        module = self._final_module.clone()
        for code in self.codes.values():
            module.link_in(llvm.parse_bitcode(code.bitcode))
        _relink(module, llvm.Linkage.external, llvm.Linkage.linkonce_odr)
        return module

    def get_asm_str(self) -> str:
        return str(self.codegen._tm.emit_assembly(self._get_module_for_linking()))


class Library(Helper):
    """A function with machine code, which is the last of `codes`. It keeps no instructions."""

    def finalize(self) -> None:
        self.codegen._check_llvm_bugs()
        module, empty = self._final_module, self.codegen._create_empty_module(self.name)
        symbol = next(one.name for one in module.functions if not one.is_declaration)
        super().finalize()
        _relink(module, llvm.Linkage.linkonce_odr, llvm.Linkage.internal)
        self._optimize_final_module()
        self._finalize_dynamic_globals()
        for one in *module.functions, *module.global_variables:  # or LLVM would end the process
            if one.is_declaration and "_ZN5numba" in one.name and one.name not in self.codes:
                raise NotImplementedError(f"{self.name} calls a kernel that calls it in turn")
        bitcode, machine = module.as_bitcode(), self.codegen._tm.emit_object(module)
        self._final_module = llvm.parse_assembly(str(empty))
        self.load(self.codes | {symbol: Code(machine, bitcode, not self._dynamic_globals)})

    def load(self, codes: Codes) -> None:
        self.codes, self._finalized, engine = codes, True, self.codegen._engine
        for symbol, code in codes.items():
            if symbol not in _loaded:
                engine._ee.add_object_file(llvm.ObjectFileRef.from_data(code.machine))
                engine.finalize_object()
                _loaded.add(symbol)

    def get_pointer_to_function(self, name: str) -> int:
        return int(self.codegen._engine.get_function_address(name))

    def _optimize_final_module(self) -> None:
        if numba.version_info.short < (0, 62):  # these have LLVM's older manager of passes
            self._optimize_functions(self._final_module)
            super()._optimize_final_module()
        else:
            tuning = llvm.create_pipeline_tuning_options(3)
            # Our loops take a vector at a time and are often short, so unrolling only costs.
            tuning.loop_vectorization, tuning.loop_unrolling = True, False
            builder = llvm.create_pass_builder(self.codegen._tm, tuning)
            builder.getModulePassManager().run(self._final_module, builder)


def _relink(module: llvm.ModuleRef, old: llvm.Linkage, new: llvm.Linkage) -> None:
    for function in module.functions:
        if function.linkage == old and not function.is_declaration:
            function.linkage = new
