// Drives one kernel through LLVM.

#include "Stages.h"

#include "headwater/Runtime/Emulated/EmulatedAbi.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/Verifier.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/IPO/AlwaysInliner.h"
#include "llvm/Transforms/IPO/GlobalDCE.h"
#include "llvm/Transforms/InstCombine/InstCombine.h"
#include "llvm/Transforms/Scalar/EarlyCSE.h"
#include "llvm/Transforms/Scalar/LICM.h"
#include "llvm/Transforms/Scalar/LoopDeletion.h"
#include "llvm/Transforms/Scalar/LoopRotation.h"
#include "llvm/Transforms/Scalar/LoopUnrollPass.h"
#include "llvm/Transforms/Scalar/SimplifyCFG.h"
#include "llvm/Transforms/Utils/Mem2Reg.h"

#include <absl/status/status_macros.h>

#include <mutex>

using namespace llvm;
using namespace headwater;
using namespace headwater::codegen;

namespace {
struct Gpu {
  unsigned capability;
  StringLiteral processor, ptxVersion;
};
} // namespace

/// The driver compiles PTX for its own GPU or a later one. Each entry has the
/// oldest PTX that holds all that kernels use of its GPU.
static constexpr Gpu kGpus[] = {
    {90, "sm_90", "+ptx81"}, {80, "sm_80", "+ptx71"}, {75, "sm_75", "+ptx70"}};

unsigned CodeTarget::getCapability() const {
  unsigned capability = 0;
  for (StringRef feature : features)
    if (feature.consume_front("sm_") && !feature.consumeInteger(10, capability))
      break;
  return capability;
}

static absl::StatusOr<Gpu> findGpu(const CodeTarget &target) {
  for (const Gpu &gpu : kGpus)
    if (gpu.capability <= target.getCapability())
      return gpu;
  return absl::FailedPreconditionError(
      "Headwater needs a GPU of sm_75 or later, not " +
      join(target.features, " "));
}

static void initializeTargets() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
}

static absl::StatusOr<std::unique_ptr<TargetMachine>>
createMachine(const CodeTarget &target) {
  static std::once_flag once;
  std::call_once(once, initializeTargets);

  Triple triple(target.isCuda() ? "nvptx64-nvidia-cuda"
                                : "x86_64-unknown-linux-gnu");
  std::string processor = "x86-64", features;
  if (target.isCuda()) {
    ABSL_ASSIGN_OR_RETURN(Gpu gpu, findGpu(target));
    processor = gpu.processor;
    features = gpu.ptxVersion;
  } else if (is_contained(target.features, "sse4.2")) {
    features = "+" + join(target.features, ",+");
  } else {
    return absl::FailedPreconditionError("Headwater needs a CPU with SSE4.2");
  }

  std::string error;
  const Target *registered = TargetRegistry::lookupTarget(triple, error);
  if (!registered)
    return absl::InternalError(error);
  TargetOptions options;
  options.FunctionSections = true;
  return std::unique_ptr<TargetMachine>(registered->createTargetMachine(
      triple, processor, features, options, Reloc::PIC_, CodeModel::Small,
      target.isCuda() ? CodeGenOptLevel::Default : CodeGenOptLevel::Less));
}

// The pipelines are built by hand: parsing one would link all of LLVM's passes.
static ModulePassManager createInlining() {
  ModulePassManager passes;
  passes.addPass(AlwaysInlinerPass());
  passes.addPass(GlobalDCEPass());
  return passes;
}

/// The emitters have already vectorized and tiled, so little is left to do.
/// Nothing here may turn a loop into a call to memset or memcpy.
static ModulePassManager createCleanup() {
  FunctionPassManager passes;
  auto simplify = [&] {
    passes.addPass(EarlyCSEPass());
    passes.addPass(InstCombinePass());
    passes.addPass(SimplifyCFGPass());
  };
  passes.addPass(PromotePass());
  simplify();
  LoopPassManager hoisting;
  hoisting.addPass(LoopRotatePass());
  hoisting.addPass(LICMPass(LICMOptions()));
  passes.addPass(createFunctionToLoopPassAdaptor(std::move(hoisting),
                                                 /*UseMemorySSA=*/true));
  LoopPassManager unrolling;
  unrolling.addPass(LoopDeletionPass());
  unrolling.addPass(LoopFullUnrollPass());
  passes.addPass(createFunctionToLoopPassAdaptor(std::move(unrolling)));
  simplify();

  ModulePassManager all;
  all.addPass(createModuleToFunctionPassAdaptor(std::move(passes)));
  return all;
}

static void runPasses(ModulePassManager passes, Module &module,
                      TargetMachine &machine) {
  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager components;
  ModuleAnalysisManager modules;
  PassBuilder builder(&machine);
  builder.registerLoopAnalyses(loops);
  builder.registerFunctionAnalyses(functions);
  builder.registerCGSCCAnalyses(components);
  builder.registerModuleAnalyses(modules);
  builder.crossRegisterProxies(loops, functions, components, modules);
  passes.run(module, modules);
}

/// Appends an error to a string. Left to itself, LLVM would exit while other
/// threads compile.
static void collectError(const DiagnosticInfo *diagnostic, void *problems) {
  if (diagnostic->getSeverity() != DS_Error)
    return;
  raw_string_ostream os(*static_cast<std::string *>(problems));
  DiagnosticPrinterRawOStream printer(os);
  diagnostic->print(printer);
}

/// Adds a body to `module`, to be inlined along with all that it calls.
static absl::StatusOr<Function *> linkBody(StringRef text, Module &module) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Module> part,
                        lowerToLLVM(text, module.getContext()));
  part->setTargetTriple(module.getTargetTriple());
  part->setDataLayout(module.getDataLayout());
  if (Linker::linkModules(module, std::move(part)))
    return absl::InternalError("a kernel's bodies do not link");
  for (Function &function : module) {
    if (function.isDeclaration())
      continue;
    function.setLinkage(GlobalValue::InternalLinkage);
    function.addFnAttr(Attribute::AlwaysInline);
  }
  Function *body = module.getFunction(kBodyName);
  body->setName("");
  return body;
}

absl::StatusOr<std::string>
headwater::codegen::compileKernel(const KernelSource &source,
                                  const CodeTarget &target) {
  if (target.kind != CodeTarget::Kind::Cpu &&
      source.sharedBytes > kMaxSharedBytes)
    return absl::InternalError("a kernel needs too much shared memory");
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<TargetMachine> machine,
                        createMachine(target));
  std::string problems;
  LLVMContext context;
  context.setDiagnosticHandlerCallBack(collectError, &problems);
  context.setDiscardValueNames(true);
  Module module(source.name, context);
  module.setTargetTriple(machine->getTargetTriple());
  module.setDataLayout(machine->createDataLayout());

  SmallVector<Function *> bodies;
  for (const std::string &text : source.bodies) {
    ABSL_ASSIGN_OR_RETURN(bodies.emplace_back(), linkBody(text, module));
  }
  Function *entry = addEntryPoint(bodies, source, target);
  runPasses(createInlining(), module, *machine);
  defineHooks(*entry, target);
  relaxArithmetic(*entry, target);
  expandMath(*entry, target);
  if (target.kind == CodeTarget::Kind::Emulated)
    checkAlignments(*entry);
  if (!target.isCuda())
    legalizeForHost(*entry);
  if (raw_string_ostream os(problems); verifyModule(module, &os))
    return absl::InternalError(problems);
  runPasses(createCleanup(), module, *machine);

  SmallString<0> code;
  raw_svector_ostream os(code);
  legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, os, nullptr,
                                   target.isCuda()
                                       ? CodeGenFileType::AssemblyFile
                                       : CodeGenFileType::ObjectFile))
    return absl::InternalError("LLVM cannot write code for this target");
  passes.run(module);
  if (!problems.empty())
    return absl::InternalError(problems);
  if (target.isCuda())
    return std::string(code);
  return linkImage(code, source.name);
}
