// The steps of `compileKernel`, in order.

#ifndef HEADWATER_LIB_CODEGEN_BACKEND_STAGES_H
#define HEADWATER_LIB_CODEGEN_BACKEND_STAGES_H

#include "Backend.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

#include <memory>

namespace llvm {
class Function;
class LLVMContext;
class Module;
class Value;
} // namespace llvm

namespace headwater::codegen {

/// `lowerToLLVM` turns a math op that no machine has an instruction for into a
/// call to "math.exp.f32", "math.tanh.afn.vector<8xf32>", and so on.
inline constexpr llvm::StringLiteral kMathPrefix = "math.";
inline constexpr llvm::StringLiteral kApproximate = ".afn.";

/// Parses a module in MLIR's standard dialects, and translates it.
absl::StatusOr<std::unique_ptr<llvm::Module>>
lowerToLLVM(llvm::StringRef text, llvm::LLVMContext &context);

/// Adds the function that the runtime calls, which in turn calls `bodies`.
llvm::Function *addEntryPoint(llvm::ArrayRef<llvm::Function *> bodies,
                              const KernelSource &source,
                              const CodeTarget &target);

/// Replaces the calls to hooks, once the bodies have been inlined into `entry`.
void defineHooks(llvm::Function &entry, const CodeTarget &target);

/// Allows the arithmetic that is faster than the exact one, where no result
/// depends on the difference.
void relaxArithmetic(llvm::Function &function, const CodeTarget &target);

/// Replaces the calls that start with kMathPrefix, and remainders.
void expandMath(llvm::Function &function, const CodeTarget &target);

/// Makes a vector's access trap unless it is as aligned as it claims to be.
void checkAlignments(llvm::Function &function);

/// Rewrites what the host would need a support library for.
void legalizeForHost(llvm::Function &function);

/// Lays an x86-64 object file out as an image, with the function `entry` first.
absl::StatusOr<std::string> linkImage(llvm::StringRef object,
                                      llvm::StringRef entry);

} // namespace headwater::codegen

#endif // HEADWATER_LIB_CODEGEN_BACKEND_STAGES_H
