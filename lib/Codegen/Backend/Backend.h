// The back ends: from the text of kernel functions to PTX or host code.

#ifndef HEADWATER_LIB_CODEGEN_BACKEND_BACKEND_H
#define HEADWATER_LIB_CODEGEN_BACKEND_BACKEND_H

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace headwater::codegen {

struct CodeTarget {
  enum class Kind : uint8_t { Cpu, Cuda, Emulated };
  Kind kind;
  /// As in Program.features.
  std::vector<std::string> features;

  bool isCuda() const { return kind == Kind::Cuda; }
  /// 90 for sm_90, and 0 for the host.
  unsigned getCapability() const;
};

/// The name that a KernelBody's function has in a KernelSource.
inline constexpr const char *kBodyName = "body";

/// All that a kernel's code depends on, apart from the target.
struct KernelSource {
  /// An identifier.
  std::string name;
  /// Printed modules. Only a group kernel has more than one.
  std::vector<std::string> bodies;
  unsigned threads = 1;
  unsigned sharedBytes = 0;
  bool isGroup = false;
  bool writesState = false;
  /// As in KernelBody.
  unsigned residents = 0;
};

/// Host images must be mapped on this boundary.
inline constexpr size_t kImageAlignment = 64;

/// Gives PTX, or a position-independent image that starts with the kernel. It
/// may be called from several threads at once.
absl::StatusOr<std::string> compileKernel(const KernelSource &source,
                                          const CodeTarget &target);

/// Changes whenever `compileKernel` may give other code for the same input.
const char *getBackendDigest();

} // namespace headwater::codegen

#endif // HEADWATER_LIB_CODEGEN_BACKEND_BACKEND_H
