// Chooses and launches the kernels of ShortAttention.cu.

#include "ShortAttention.h"

#include "AttentionGraph.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

using namespace headwater;
using namespace headwater::cuda;

static constexpr char kPtx[] = {
#embed "ShortAttention.ptx"
};

bool ShortAttention::suits(const BoundAttention &op) {
  // With fewer heads in all, even cuDNN takes no longer than its launches.
  constexpr int64_t manyHeads = 128;
  auto [batch, heads, queries] = getBiasSizes(op);
  return op.batch * op.queryHeads >= manyHeads &&
         std::max({op.queryLength, op.keyLength, op.headSize, op.valueSize}) <=
             kShortLength &&
         op.queryHeads == op.keyHeads && !op.isPacked() && !op.keyLengths &&
         !op.hasWindow() && op.alibiSlopes.empty() && op.dropoutRatio == 0 &&
         (!op.bias || op.biasType == op.dtype) &&
         (!op.biasGrad ||
          (heads == op.queryHeads && queries == op.queryLength));
}

template <typename Parameters>
absl::StatusOr<Step>
ShortAttention::prepareLaunch(const std::string &name, int64_t blocks,
                              int threads, const Parameters &parameters) {
  if (!module) {
    ABSL_ASSIGN_OR_RETURN(module, context.loadModule({kPtx, sizeof(kPtx)}));
  }
  ABSL_ASSIGN_OR_RETURN(CUfunction function, context.getFunction(module, name));
  return Step{"short", [this, function, blocks, threads, parameters] {
                return context.launch(function, {blocks}, threads,
                                      Arguments::of(parameters));
              }};
}

absl::StatusOr<Step>
ShortAttention::prepare(const AttentionParameters &attention) {
  const Sequences &lengths = attention.sequences;
  int64_t heads = attention.queryHeads;
  ShortAttentionParameters parameters{attention, lengths.batch};
  auto prepareHeads = [&] {
    bool isNarrow = std::max(attention.headSize, attention.valueSize) <= 32;
    std::string name = fmt::format(
        "{}{}{}", attention.resultGrad.address ? "differentiate" : "attend",
        attention.query.type == FloatType::BF16 ? "Bf16" : "F16",
        isNarrow ? "Narrow" : "Wide");
    return prepareLaunch(name, parameters.groups * heads, kShortThreads,
                         parameters);
  };
  if (!attention.biasGrad.address || attention.biasSizes[0] == lengths.batch)
    return prepareHeads();

  // The batch shares a bias. There are only enough sums to fill the GPU.
  constexpr int64_t enoughBlocks = 792;
  parameters.groups =
      std::clamp<int64_t>(enoughBlocks / heads, 1, lengths.batch);
  int64_t area = lengths.queryLength * lengths.keyLength;
  Arena &workspace = context.getWorkspace();
  ABSL_RETURN_IF_ERROR(workspace.grow(parameters.groups * heads * area *
                                      int64_t{sizeof(float)}));
  parameters.attention.biasGrad = {workspace.getAddress(),
                                   {heads * area, area, lengths.keyLength},
                                   FloatType::F32};
  GroupSumParameters sum{parameters.groups,      heads,
                         lengths.queryLength,    lengths.keyLength,
                         workspace.getAddress(), attention.biasGrad};
  ABSL_ASSIGN_OR_RETURN(Step first, prepareHeads());
  ABSL_ASSIGN_OR_RETURN(Step second,
                        prepareLaunch("sumGroups", countBlocks(heads * area),
                                      kBuiltinThreads, sum));
  return joinSteps("short", {first, second});
}
