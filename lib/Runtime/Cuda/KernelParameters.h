// What the host passes to the hand-written kernels.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_KERNELPARAMETERS_H
#define HEADWATER_LIB_RUNTIME_CUDA_KERNELPARAMETERS_H

#include "headwater/Runtime/Convolution.h"
#include "headwater/Runtime/KernelAbi.h"

#include <cstdint>

namespace headwater::cuda {

/// The threads in a block of any kernel of Kernels.cu.
inline constexpr int kBuiltinThreads = 256;
inline constexpr int kWarpSize = 32;

constexpr int64_t countPieces(int64_t size, int64_t piece) {
  return (size + piece - 1) / piece;
}

constexpr int64_t countBlocks(int64_t threads) {
  return countPieces(threads, kBuiltinThreads);
}

/// The warps that it takes to give each element of a row a thread.
constexpr int64_t countChunks(int64_t size) {
  return countPieces(size, kWarpSize);
}

enum class FloatType : int64_t { F32, F16, BF16 };

/// A BoundView, and the type of its elements.
struct Operand {
  uint64_t address;
  int64_t strides[3];
  FloatType type;
};

struct EpilogueParameters {
  int64_t batch, rows, columns;
  Operand result;
  uint64_t bias, addend;
};

/// The gelu of a BoundMatmul's result, or the slope that this is multiplied by.
struct GeluParameters {
  int64_t rows, columns;
  Operand result, gelu;
  uint64_t columnSums;
  bool isExact;
};

struct ConvolutionParameters {
  ConvolutionGeometry geometry;
  FloatType type;
};

/// Where attention's sequences lie, as in BoundAttention.
struct Sequences {
  int64_t batch, queryLength, keyLength, queryCapacity, keyCapacity;
  uint64_t keyLengths, queryStarts, keyStarts;
};

/// An operand of attention whose rows belong to either queries or keys.
struct RowOperand {
  Operand operand;
  int64_t heads, size;
  bool ofKeys;
};

/// The most operands of one attention that can be packed.
inline constexpr int kMaxRowOperands = 8;

/// Asks for the small tensors that cuDNN needs, each at an address that is not
/// zero.
struct SetupParameters {
  Sequences sequences;
  uint64_t control;
  uint32_t dropoutStream;
  /// Two int64: the seed, and 16 bytes after it, its offset.
  uint64_t seed;
  /// int32[batch]
  uint64_t queryLengths, keyLengths;
  /// int64[batch + 1] for each packed operand.
  uint64_t starts[kMaxRowOperands];
  RowOperand operands[kMaxRowOperands];
};

/// Asks for zeros in the rows that belong to no sequence.
struct GapParameters {
  Sequences sequences;
  RowOperand operands[3];
};

/// A BoundAttention.
struct AttentionParameters {
  Sequences sequences;
  int64_t queryHeads, keyHeads, headSize, valueSize;
  float scale, dropoutRatio;
  uint32_t dropoutStream;
  bool causal;
  uint64_t control, alibiSlopes, logSumExp;
  Operand query, key, value, result, bias;
  Operand resultGrad, queryGrad, keyGrad, valueGrad, biasGrad;
  /// The batch, heads and queries that the bias's gradient has; 1 for an axis
  /// that it is summed over.
  int64_t biasSizes[3];
  int64_t windowBefore, windowAfter;
};

/// The most queries, keys and elements of a head in ShortAttention.cu, and the
/// threads that take one head.
inline constexpr int kShortLength = 64, kShortThreads = 128;

struct ShortAttentionParameters {
  AttentionParameters attention;
  /// Each head has this many blocks, which take turns along the batch. Each
  /// gives one sum of the bias's gradient, as if that were a batch's.
  int64_t groups;
};

/// Asks for the sum of float32[groups, heads, queries, keys] over the groups.
struct GroupSumParameters {
  int64_t groups, heads, queries, keys;
  uint64_t source;
  Operand target;
};

/// The rows and columns of a tile in TiledAttention.cuh. A block has two groups
/// of threads, each with a tile.
inline constexpr int kTile = 64, kTiledThreads = 256;
inline constexpr int kTileBytes = kTile * kTile * sizeof(uint16_t);

/// The blocks that it takes to give each tile a group.
template <typename Count>
constexpr Count countPairs(Count tiles) {
  return (tiles + 1) / 2;
}

/// In the order in which a group's threads hold them.
struct FloatTile {
  float elements[kTile * kTile];
};

/// What the backward pass keeps of a tile of queries.
struct TileNotes {
  /// For each two queries: their log-sum-exps in base 2, and then the means of
  /// their weights' gradients. All are negated.
  float statistics[2 * kTile];
  /// The sums so far.
  FloatTile queryGrad;
};

/// The tiles of keys that the forward pass has room for.
inline constexpr int kKeyStages = 3;

/// A block's shared memory.
inline constexpr int kForwardSharedBytes = (2 + 2 * kKeyStages) * kTileBytes;
inline constexpr int kBackwardSharedBytes =
    12 * kTileBytes + 2 * sizeof(TileNotes::statistics);

/// The keys that a block takes in summing the shares of a group.
inline constexpr int kSummedKeys = kTiledThreads / (kTile / 8);

/// Dropout compares 15 random bits with a threshold.
inline constexpr int kDropoutLevels = 1 << 15;

struct TiledAttentionParameters {
  AttentionParameters attention;
  /// The levels below this one are dropped.
  uint32_t threshold;
  /// The share of the others.
  float keptShare;
  /// The elements of a head that the kernels compute.
  uint32_t width;
  /// Of the longest sequence.
  uint32_t queryTiles, keyTiles;
  /// How many heads have their blocks sorted together, the longest first.
  uint32_t sortedHeads;
  /// How many heads of queries share one of keys and values.
  uint32_t groupSize;
  /// Where each head of queries stores its share of the keys' and the values'
  /// gradients. Without groups, these are the gradients themselves.
  Operand keyShares, valueShares;
  /// TileNotes[heads, notesPerHead], for the backward pass.
  uint64_t notes;
  int64_t notesPerHead;
  /// uint32_t[batch, heads], for the backward pass.
  uint64_t blocksDone;
  /// Optional: FloatTile[the bias's heads, queryTiles, keyTiles].
  uint64_t biasTiles, biasGradTiles;
};

/// What a block of GeluProduct.cu computes at a time.
inline constexpr int kPatchRows = 3 * kTile, kPatchColumns = 2 * kTile;
static_assert(kPatchRows == kSummedRows);
inline constexpr int kProductThreads = 384;

/// Its shared memory has stages for the factors, a dock for the results of each
/// of two groups, and then barriers.
inline constexpr int kProductStages = 4, kDockTiles = 4;
inline constexpr int kProductTiles =
    kProductStages * (kPatchRows + kPatchColumns) / kTile + 2 * kDockTiles;
inline constexpr int kProductSharedBytes = kProductTiles * kTileBytes + 256;

/// A CUtensorMap.
struct alignas(128) MatrixMap {
  uint64_t words[16];
};

struct GeluProductParameters {
  /// The boxes of the lhs are half a patch's rows, and all others are tiles.
  /// The last is the gelu that is written, or else the gelu's input.
  MatrixMap lhs, rhs, result, gelu;
  uint64_t bias, columnSums;
  int32_t columns;
  /// The tiles along the factors' common axis.
  uint32_t steps;
  uint32_t rowPatches, columnPairs;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_KERNELPARAMETERS_H
