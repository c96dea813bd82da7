// What the blocks of one head share in the backward pass: the statistics of its
// queries, and the sums that become their gradient.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_TILEDNOTES_CUH
#define HEADWATER_LIB_RUNTIME_CUDA_TILEDNOTES_CUH

#include "TiledAttention.cuh"

namespace headwater::cuda {

/// The notes of a head's tiles. A packed sequence has as many as it needs.
DEVICE TileNotes *getNotes(const TiledAttentionParameters &p,
                           const Head &head) {
  uint32_t first = head.p.sequences.queryStarts
                       ? head.firstQuery / kTile + head.batch
                       : head.batch * p.queryTiles;
  return &at<TileNotes>(p.notes, int64_t{head.head} * p.notesPerHead + first);
}

/// A block notes the statistics of `Tiles` tiles of queries, from `first` on.
template <FloatType Type, int Tiles>
DEVICE void noteStatistics(const TiledAttentionParameters &parameters,
                           const Head &head, int first) {
  using Halves = Half<Type> __attribute__((ext_vector_type(8)));
  const AttentionParameters &p = parameters.attention;
  Rows results = head.ofQueries(p.result, p.valueSize),
       grads = head.ofQueries(p.resultGrad, p.valueSize);
  int row = getThreadInBlock() / 4;
  Vector result[Tiles][2] = {}, grad[Tiles][2] = {};
  float logSumExp[Tiles];
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    int query = first + tile * kTile, position = query + row;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (int vector = 4 * i + getLane() % 4; results.has(position, vector)) {
        result[tile][i] = results.at(query, row, vector);
        grad[tile][i] = grads.at(query, row, vector);
      }
    // A spare row, or one that saw no key, gets weights of zero.
    logSumExp[tile] = position < head.queryCount
                          ? getLogSumExp(p, {head.batch, head.head}, position)
                          : -kInfinity;
  }

  auto get = [](const Vector *vectors, int i) INLINED -> float {
    return __builtin_bit_cast(Halves, vectors[i / 8])[i % 8];
  };
  TileNotes *notes = getNotes(parameters, head) + first / kTile;
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      sum += get(result[tile], i) * get(grad[tile], i);
    sum = sumRow(sum);
    if (getLane() % 4 == 0 && first + tile * kTile < head.queryCount) {
      float *pair = notes[tile].statistics + row / 2 * 4 + row % 2;
      pair[0] = logSumExp[tile] == -kInfinity ? -kInfinity
                                              : -logSumExp[tile] * kLog2E;
      pair[2] = -sum * parameters.keptShare;
    }
  }
}

/// A block starts the notes of a tile of queries.
template <FloatType Type>
DEVICE void startNotes(const TiledAttentionParameters &p, uint32_t block) {
  Head head(p, block / p.queryTiles);
  int tile = block % p.queryTiles;
  if (tile == 0 && getThreadInBlock() == 0)
    at<uint32_t>(p.blocksDone, head.number) = 0;
  if (tile * kTile >= head.queryCount)
    return;
  noteStatistics<Type, 1>(p, head, tile * kTile);
  auto *sums =
      reinterpret_cast<Floats *>(getNotes(p, head)[tile].queryGrad.elements);
  for (uint32_t i = getThreadInBlock(); i < kTile * p.width / 4;
       i += kTiledThreads)
    sums[i] = 0;
}

/// Whether all others of the head's `blocks` have asked before. If so, this one
/// can read all that they had added by then.
DEVICE bool isLastOfHead(const TiledAttentionParameters &p, const Head &head,
                         uint32_t blocks) {
  __syncthreads();
  uint32_t earlier = 0;
  if (blocks > 1 && getThreadInBlock() == 0)
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(earlier)
                 : "l"(&at<uint32_t>(p.blocksDone, head.number))
                 : "memory");
  return __nvvm_bar0_or(earlier + 1 == blocks) != 0;
}

/// Spares the memory what a warp has read of a tile, and will not read again.
DEVICE void forgetStrip(FloatTile &tile) {
  constexpr int kVectorsOfLine = 8;
  int lane = getLane();
  Floats *ofWarp = locate(tile, lane / 4 * 8) - lane;
  asm volatile(
      "discard.global.L2 [%0], 128;" ::"l"(ofWarp + lane % 4 * kVectorsOfLine)
      : "memory");
}

/// Each group stores the gradient of `Tiles` tiles of queries. They take turns
/// from the tile `first` on.
template <Form F, int Tiles>
DEVICE void finishNotes(const TiledAttentionParameters &parameters,
                        const Head &head, int first) {
  const AttentionParameters &p = parameters.attention;
  TileNotes *notes = getNotes(parameters, head);
  float factor = p.scale / parameters.keptShare;
  int group = getGroup();
  Strip<F.width> sums[Tiles];
#pragma unroll
  for (int i = 0; i < Tiles; ++i)
    if (int tile = first + 2 * i + group; tile * kTile < head.queryCount)
      sums[i] = loadStrip<F.width>(notes[tile].queryGrad, 0);
#pragma unroll
  for (int i = 0; i < Tiles; ++i)
    if (int tile = first + 2 * i + group; tile * kTile < head.queryCount) {
      storeRows<F.type>(head.ofQueries(p.queryGrad, p.headSize), tile * kTile,
                        sums[i], getFixedFirstTile() + group, factor, factor);
      forgetStrip(notes[tile].queryGrad);
    }
}

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_TILEDNOTES_CUH
