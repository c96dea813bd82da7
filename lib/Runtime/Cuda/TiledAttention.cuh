// Attention in tiles of 64 queries and 64 keys, for Hopper. No score
// reaches memory: the forward pass keeps a running softmax, and the backward
// pass computes the weights again from its log-sum-exps. The method is that of
// Dao, "FlashAttention-2" (2023). This file has what the two passes share.
//
// A block has two groups of threads, and a processor has room for two blocks or
// three. So one group's products run while others work on their scores.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_TILEDATTENTION_CUH
#define HEADWATER_LIB_RUNTIME_CUDA_TILEDATTENTION_CUH

#include "Tiles.cuh"

#include "headwater/Runtime/AttentionSeed.h"

/// Defines a kernel from the template BODY, given the fields of its form. It
/// may be launched before the one in front of it has ended.
#define TILED_KERNEL(NAME, BODY, ...)                                          \
  KERNEL __attribute__((                                                       \
      flatten,                                                                 \
      launch_bounds(kTiledThreads, countResidentBlocks({__VA_ARGS__}))))       \
  NAME(const TiledAttentionParameters p) {                                     \
    checkFirstTile();                                                          \
    awaitEarlierKernel();                                                      \
    BODY<Form{__VA_ARGS__}>(p);                                                \
  }

/// The same for each type.
#define TILED_TYPES(NAME, BODY, ...)                                           \
  TILED_KERNEL(NAME##Bf16, BODY, FloatType::BF16, __VA_ARGS__)                 \
  TILED_KERNEL(NAME##F16, BODY, FloatType::F16, __VA_ARGS__)

/// The same for each width and term. Only full width comes with a term.
#define TILED_FORMS(NAME, BODY, DROPS)                                         \
  TILED_TYPES(NAME##32, BODY, Term::None, 32, DROPS)                           \
  TILED_TYPES(NAME##40, BODY, Term::None, 40, DROPS)                           \
  TILED_TYPES(NAME, BODY, Term::None, kTile, DROPS)                            \
  TILED_TYPES(NAME##Biased, BODY, Term::Bias, kTile, DROPS)                    \
  TILED_TYPES(NAME##Sloped, BODY, Term::Alibi, kTile, DROPS)

namespace headwater::cuda {

/// What is added to the scores.
enum class Term : uint8_t { None, Bias, Alibi };

/// What a kernel knows when it is compiled.
struct Form {
  FloatType type;
  Term term = Term::None;
  /// The most elements of a head.
  int width = kTile;
  bool drops = false;

  constexpr bool isBiased() const { return term == Term::Bias; }
};

/// One head of one sequence.
struct Head {
  MEMBER Head(const TiledAttentionParameters &parameters, uint32_t number)
      : p(parameters.attention), number(number),
        batch(number / static_cast<uint32_t>(p.queryHeads)),
        head(number % static_cast<uint32_t>(p.queryHeads)),
        keyHead(number / parameters.groupSize %
                static_cast<uint32_t>(p.keyHeads)) {
    Range queries = getRange(p.sequences, false, batch),
          keys = getRange(p.sequences, true, batch);
    firstQuery = agree(queries.begin);
    queryCount = agree(queries.length);
    firstKey = agree(keys.begin);
    keyCount = agree(keys.length);
  }

  MEMBER Rows getRows(const Operand &operand, uint32_t owner, int first,
                      int count, int size) const {
    return {&at<uint16_t>(operand.address,
                          getOffset(operand, {batch, owner, first})),
            operand.strides[2], count, size};
  }
  MEMBER Rows ofQueries(const Operand &operand, int size) const {
    return getRows(operand, head, firstQuery, queryCount, size);
  }
  MEMBER Rows ofKeys(const Operand &operand, int size) const {
    return getRows(operand, keyHead, firstKey, keyCount, size);
  }
  MEMBER Rows ofShares(const Operand &operand, int size) const {
    return getRows(operand, head, firstKey, keyCount, size);
  }

  /// Whether the tile of queries from `query` on sees any of the tile of keys
  /// from `key` on.
  MEMBER bool seesAny(int query, int key) const {
    return query < queryCount && key < keyCount && (!p.causal || key <= query);
  }
  /// Whether the queries from `query` on see all keys of that tile.
  MEMBER bool seesAll(int query, int key) const {
    return key + kTile <= countVisible(query);
  }
  MEMBER int countVisible(int query) const {
    return p.causal && query < keyCount ? query + 1 : keyCount;
  }
  /// How many of the first queries do not see a key.
  MEMBER int countBlind(int key) const {
    return key >= keyCount ? __INT_MAX__ : (p.causal ? key : 0);
  }

  const AttentionParameters &p;
  uint32_t number, batch, head, keyHead;
  int firstQuery, queryCount, firstKey, keyCount;
};

/// A block's head, and its place among that head's blocks, of which there are
/// `pairs`. Under a causal mask the first takes longest, and must not be among
/// the last to start. But a head's blocks share what is cached, so only a few
/// heads are mixed.
struct Turn {
  MEMBER Turn(const TiledAttentionParameters &p, uint32_t pairs) {
    if (p.sortedHeads == 1) {
      head = getBlock() / pairs;
      pair = getBlock() % pairs;
      return;
    }
    uint32_t heads = countAllBlocks() / pairs,
             later = countAllBlocks() - 1 - getBlock();
    uint32_t end = heads - later / (p.sortedHeads * pairs) * p.sortedHeads,
             mixed = end < p.sortedHeads ? end : p.sortedHeads;
    later %= p.sortedHeads * pairs;
    head = end - 1 - later % mixed;
    pair = pairs - 1 - later / mixed;
  }

  uint32_t head, pair;
};

//===----------------------------------------------------------------------===//
// Dropout
//===----------------------------------------------------------------------===//

/// The masks of one head. Each score has a random level, and is dropped if that
/// is below a threshold.
class Dropout {
public:
  MEMBER Dropout(const TiledAttentionParameters &p, const Head &head)
      : threshold(p.threshold * 0x10001) {
    uint64_t seed = getAttentionSeed(at<Control>(p.attention.control),
                                     p.attention.dropoutStream);
    secret = agree(seed);
    stream = agree((seed >> 32) + head.number);
  }

  /// The levels of the 16 queries and 16 keys from these on.
  MEMBER Squares draw(int query, int key) const {
    auto [first, second] = drawWords(query, key);
    return {{first, second, swapBytes(first), swapBytes(second)}};
  }

  /// The same, with a row for each key.
  MEMBER Squares drawTransposed(int query, int key) const {
    Words words = drawWords(query, key);
    uint32_t first = transposeSquare(words.low),
             second = transposeSquare(words.high);
    return {{first, swapBytes(first), second, swapBytes(second)}};
  }

  // Without their signs, float16 numbers are ordered as their bits are, and NaN
  // comes last. So one instruction compares two levels.

  /// Zeroes those of two halves that are dropped.
  MEMBER uint32_t apply(uint32_t levels, uint32_t halves) const {
    uint32_t mask;
    asm("{ .reg .b32 level; abs.f16x2 level, %1; set.geu.u32.f16x2 %0, level, "
        "%2; }"
        : "=r"(mask)
        : "r"(levels), "r"(threshold));
    return halves & mask;
  }

  /// The same for two floats.
  MEMBER void apply(uint32_t levels, float *pair) const {
    asm("{ .reg .b32 level; .reg .pred low, high; abs.f16x2 level, %2; "
        "setp.geu.f16x2 low|high, level, %3;"
        "selp.f32 %0, %0, 0f00000000, low; selp.f32 %1, %1, 0f00000000, high; }"
        : "+f"(pair[0]), "+f"(pair[1])
        : "r"(levels), "r"(threshold));
  }

private:
  struct Words {
    uint32_t low, high;
  };

  /// Philox2x32-10, from Salmon et al., "Parallel random numbers: as easy as 1,
  /// 2, 3".
  MEMBER Words drawWords(uint32_t query, uint32_t key) const {
    Words x = {query << 14 | key << 1 | getLane(), stream};
#pragma unroll
    for (uint32_t round = 0; round < 10; ++round) {
      // LLVM would multiply all 64 bits.
      Words product;
      asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, 0xD256D193; mov.b64 {%0, "
          "%1}, wide; }"
          : "=r"(product.low), "=r"(product.high)
          : "r"(x.low));
      x = {product.high ^ x.high ^ (secret + round * 0x9E3779B9), product.low};
    }
    return x;
  }

  /// Random bits cost more than all else, so two levels share each 16. Each has
  /// a byte of its own, and the other's only decides a tie.
  MEMBER static uint32_t swapBytes(uint32_t levels) {
    return __nvvm_prmt(levels, 0, 0x2301);
  }

  uint32_t threshold, secret, stream;
};

//===----------------------------------------------------------------------===//
// The bias
//===----------------------------------------------------------------------===//

/// ALiBi's term for one head. It is divided by the scale, so that products can
/// start from it.
class Ramp {
public:
  MEMBER Ramp(const Head &head, Term term)
      : slope(term == Term::Alibi
                  ? at<float>(head.p.alibiSlopes, head.head) / head.p.scale
                  : 0) {}

  /// For the queries and keys from these on. A row belongs to a query, unless
  /// the strip is `Transposed`.
  template <int Columns, bool Transposed>
  MEMBER Strip<Columns> getStrip(int query, int key) const {
    float step = Transposed ? -slope : slope;
    int corner = (Transposed ? query - key : key - query) + getColumnOf(0, 0);
    Strip<Columns> strip;
    forEachElement<Columns>([&](int part, int i) {
      int fromCorner = 8 * (part - i / 2) + i % 2;
      strip.parts[part][i] =
          __builtin_fmaf(step, static_cast<float>(fromCorner),
                         step * static_cast<float>(corner - getRowOf(0)));
    });
    return strip;
  }

private:
  float slope;
};

/// Of the tiles at `address`, the one that has a score.
DEVICE FloatTile &getBiasTile(const TiledAttentionParameters &p,
                              uint64_t address, const Head &head,
                              uint32_t query, uint32_t key) {
  uint32_t owner = p.attention.biasSizes[1] == 1 ? 0 : head.head;
  return at<FloatTile>(address,
                       (owner * p.queryTiles + query / kTile) * p.keyTiles +
                           key / kTile);
}

/// The tile of the bias that a group has, in a launch whose first blocks have
/// one for each.
struct BiasTask {
  MEMBER explicit BiasTask(const TiledAttentionParameters &p)
      : p(p), number(2 * getBlock() + getGroup()) {}

  MEMBER static uint32_t countAll(const TiledAttentionParameters &p) {
    return p.attention.biasSizes[1] * p.queryTiles * p.keyTiles;
  }
  MEMBER bool exists() const { return number < countAll(p); }

  /// Calls `body` with each of a thread's elements that the operand has, and
  /// with its offset there.
  template <bool Transposed, typename Body>
  MEMBER void forEachScore(const Operand &operand, Body body) const {
    const Sequences &s = p.attention.sequences;
    uint32_t row = number / p.keyTiles;
    int firstQuery = row % p.queryTiles * kTile,
        firstKey = number % p.keyTiles * kTile;
    forEachElement<kTile>([&](int part, int i) INLINED {
      int query =
          firstQuery + (Transposed ? getColumnOf(part, i) : getRowOf(i));
      int key = firstKey + (Transposed ? getRowOf(i) : getColumnOf(part, i));
      if (query < s.queryLength && key < s.keyLength)
        body(part, i, getOffset(operand, {0, row / p.queryTiles, query}) + key);
    });
  }

  const TiledAttentionParameters &p;
  uint32_t number;
};

/// Makes tiles of the bias over the scale, which products can then start from.
template <FloatType Type, bool Transposed>
DEVICE void arrangeBias(const TiledAttentionParameters &p) {
  // What is finite must stay so.
  constexpr float kLargest = 1e30F;
  BiasTask task(p);
  if (!task.exists())
    return;
  const Operand &bias = p.attention.bias;
  float inverse = 1 / p.attention.scale;
  Strip<kTile> strip;
  if (p.biasGradTiles)
    storeStrip(at<FloatTile>(p.biasGradTiles, task.number), strip);
  task.forEachScore<Transposed>(
      bias, [&](int part, int i, int64_t offset) INLINED {
        strip.parts[part][i] = at<Half<Type>>(bias.address, offset);
      });
  forEachElement<kTile>([&](int part, int i) {
    float &term = strip.parts[part][i];
    if (__builtin_fabsf(term) > kLargest && !__builtin_isinf(term))
      term = term < 0 ? -kLargest : kLargest;
    term *= inverse;
  });
  storeStrip(at<FloatTile>(p.biasTiles, task.number), strip);
}

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_TILEDATTENTION_CUH
