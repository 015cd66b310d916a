"""LLVM's optimiser and back ends."""

import threading

import llvmlite.binding as llvm

LOCK = threading.Lock()  # Its context is global.


def optimised(
    text: str, triple: str, cpu: str, features: str, *, jit: bool
) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """No instruction carries a fast-math flag, so LLVM neither reorders nor contracts any."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=3, jit=jit, codemodel="jitdefault" if jit else "default"
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return module, machine
