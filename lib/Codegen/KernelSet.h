// The distinct kernels of one variant.

#ifndef HEADWATER_LIB_CODEGEN_KERNELSET_H
#define HEADWATER_LIB_CODEGEN_KERNELSET_H

#include "Backend/Backend.h"

#include "headwater/Codegen/Kernel.h"
#include "headwater/Runtime/DeviceInfo.h"
#include "headwater/Runtime/Program_generated.h"

#include "llvm/ADT/StringMap.h"

#include <map>

namespace headwater::codegen {

class KernelSet {
public:
  explicit KernelSet(const DeviceInfo &device);

  struct Call {
    /// Equal functions have the same number.
    unsigned body;
    unsigned threads;
    KernelLaunch launch;
  };

  mlir::FailureOr<Call> emit(plan::FusionOp fusion);

  /// The index of the kernel that runs these bodies, which have equally many
  /// threads.
  uint32_t getKernel(llvm::ArrayRef<unsigned> numbers, bool isGroup,
                     bool writesState);

  /// Writes each kernel's fusions, its MLIR, and PTX once it is compiled, to
  /// `dumpFolder` unless that is empty.
  absl::Status compileInto(format::VariantT &variant,
                           llvm::StringRef dumpFolder) const;

private:
  struct Body {
    /// The first that gave this function.
    plan::FusionOp fusion;
    llvm::StringRef text;
    unsigned threads, sharedBytes, residents;
  };

  mlir::FailureOr<Call> emitAnew(plan::FusionOp fusion);
  absl::Status dumpFusions(llvm::StringRef folder) const;

  CodeTarget target;
  Machine machine;
  /// The fusions that have been emitted, by a hash of their ops.
  std::multimap<size_t, std::pair<plan::FusionOp, Call>> emitted;
  llvm::StringMap<unsigned> bodyNumbers;
  std::vector<Body> bodies;
  std::map<std::tuple<std::vector<unsigned>, bool, bool>, uint32_t> indices;
  std::vector<KernelSource> sources;
};

} // namespace headwater::codegen

#endif // HEADWATER_LIB_CODEGEN_KERNELSET_H
