// Attention over many short sequences, such as the windows of an image. cuDNN's
// tiles of 128 queries and keys would be mostly empty.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_SHORTATTENTION_H
#define HEADWATER_LIB_RUNTIME_CUDA_SHORTATTENTION_H

#include "Context.h"

namespace headwater::cuda {

class ShortAttention {
public:
  explicit ShortAttention(Context &context) : context(context) {}

  /// Of an attention that cuDNN would take.
  static bool suits(const BoundAttention &op);

  absl::StatusOr<Step> prepare(const AttentionParameters &attention);

private:
  template <typename Parameters>
  absl::StatusOr<Step> prepareLaunch(const std::string &name, int64_t blocks,
                                     int threads, const Parameters &parameters);

  Context &context;
  Owned<CUmodule> module;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_SHORTATTENTION_H
