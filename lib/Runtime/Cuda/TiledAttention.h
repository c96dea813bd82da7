// Attention on Hopper where cuDNN is slow: with dropout, ALiBi or narrow heads,
// over packed sequences, and in most backward passes.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_TILEDATTENTION_H
#define HEADWATER_LIB_RUNTIME_CUDA_TILEDATTENTION_H

#include "Context.h"

namespace headwater::cuda {

class TiledAttention {
public:
  explicit TiledAttention(Context &context) : context(context) {}

  /// Of an attention that cuDNN would take. With dropout, both passes get the
  /// same answer, since these masks differ from cuDNN's.
  bool suits(const BoundAttention &op) const;

  /// Rows that belong to no sequence are left unwritten.
  absl::StatusOr<std::vector<Step>>
  prepare(const AttentionParameters &attention);

private:
  absl::StatusOr<Step>
  prepareLaunch(std::string name, int64_t blocks, int sharedBytes,
                const TiledAttentionParameters &parameters);

  Context &context;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_TILEDATTENTION_H
