"""LLVM's optimiser, its back ends, and machine code in memory."""

import threading

import llvmlite.binding as llvm

LOCK = threading.Lock()  # Its context is global.
_OLDEST_LLVM = 22  # LLVM 20 aborts the process on some kernels.


def target_machine(
    triple: str, cpu: str, features: str, *, jit: bool, level: int = 3
) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=level, jit=jit, codemodel="jitdefault" if jit else "default"
    )


def _parsed(text: str, triple: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    if llvm.llvm_version_info[0] < _OLDEST_LLVM:
        raise RuntimeError(
            "jaxrl_tabular needs llvmlite 0.48 or later. Installing an older Numba brings back an "
            "older llvmlite; if you use Numba, run pip install --upgrade numba llvmlite"
        )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    return module


def unoptimised(
    text: str, triple: str, cpu: str, features: str
) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """For machine code in about a twelfth of the time."""
    machine = target_machine(triple, cpu, features, jit=True, level=0)
    return _parsed(text, triple, machine), machine


def optimised(
    text: str, triple: str, cpu: str, features: str, *, jit: bool
) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """It computes what the text says, to the bit, as long as that has no fast-math flags."""
    machine = target_machine(triple, cpu, features, jit=jit)
    module = _parsed(text, triple, machine)
    # By default, LLVM takes a request to vectorise a loop as leave to reorder its sums.
    llvm.set_option("jaxrl_tabular", "-hints-allow-reordering=false")
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return module, machine


class MachineCode:
    """An object file for this machine, loaded. Its addresses hold as long as this lives."""

    def __init__(self, content: bytes) -> None:
        with LOCK:
            machine = target_machine(llvm.get_process_triple(), "", "", jit=True)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(content))
            self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        with LOCK:
            return self._engine.get_global_value_address(symbol)
