// Attention whose queries and keys each fit in one tile. A block takes one head
// of one sequence. Each of its four warps has 16 queries, and all their scores
// in registers.

#include "Strips.cuh"

using namespace headwater;
using namespace headwater::cuda;

namespace {
using Parameters = ShortAttentionParameters;

/// Halves in shared memory. The padding spreads a column over the banks.
struct alignas(16) Tile {
  uint16_t rows[kShortLength][kShortLength + 8];
};

using Scores = Strip<kShortLength>;

} // namespace

/// In bytes, from a tile's first element.
DEVICE uint32_t getDistance(int row, int column) {
  return row * sizeof(Tile::rows[0]) + column * sizeof(uint16_t);
}

/// An address in shared memory.
DEVICE uint32_t locate(const Tile &tile, int row, int column) {
  using Shared = const __attribute__((address_space(3))) Tile *;
  return static_cast<uint32_t>(reinterpret_cast<uint64_t>((Shared)&tile)) +
         getDistance(row, column);
}

//===----------------------------------------------------------------------===//
// Tensor cores
//===----------------------------------------------------------------------===//

/// The 16 x 16 elements from a row and a column on. The second square lies
/// below the first if `GoesDown`, and otherwise beside it.
template <bool GoesDown, bool Transposes>
DEVICE Squares loadSquares(const Tile &tile, int row, int column) {
  int second = getLane() / 8 % 2 * 8, third = getLane() / 16 * 8;
  uint32_t start = locate(tile, getLane() % 8 + (GoesDown ? second : third),
                          GoesDown ? third : second) +
                   getDistance(row, column);
  Squares squares;
#define LOAD(SUFFIX)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" SUFFIX                          \
               ".shared.b16 {%0, %1, %2, %3}, [%4];"                           \
               : "=r"(squares.pairs[0]), "=r"(squares.pairs[1]),               \
                 "=r"(squares.pairs[2]), "=r"(squares.pairs[3])                \
               : "r"(start)                                                    \
               : "memory")
  if constexpr (Transposes)
    LOAD(".trans");
  else
    LOAD("");
#undef LOAD
  return squares;
}

/// Adds the product of 16 x 16 and 16 x 8 elements to a part.
template <FloatType Type>
DEVICE void addProduct(float (&sum)[4], const Squares &left,
                       const uint32_t *right) {
#define MULTIPLY(TYPE)                                                         \
  asm volatile(                                                                \
      "mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                 \
      : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]),            \
        "r"(left.pairs[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (Type == FloatType::BF16)
    MULTIPLY("bf16");
  else
    MULTIPLY("f16");
#undef MULTIPLY
}

/// The warp's rows of left . right^T, whose rows have `Size` elements.
template <FloatType Type, int Size>
DEVICE Scores multiplyRows(const Tile &left, const Tile &right) {
  Scores product;
#pragma unroll
  for (int k = 0; k < Size; k += 16) {
    Squares own = loadSquares<true, false>(left, getFirstRow(), k);
#pragma unroll
    for (int part = 0; part < kShortLength / 8; part += 2) {
      Squares others = loadSquares<false, false>(right, 8 * part, k);
      addProduct<Type>(product.parts[part], own, others.pairs);
      addProduct<Type>(product.parts[part + 1], own, others.pairs + 2);
    }
  }
  return product;
}

/// Mixes the rows of `tile`. `getWeights(k)` is for the 16 rows from k on.
template <FloatType Type, int Size, typename GetWeights>
DEVICE Strip<Size> mixRows(const Tile &tile, GetWeights getWeights) {
  Strip<Size> mixed;
#pragma unroll
  for (int k = 0; k < kShortLength; k += 16) {
    Squares weights = getWeights(k);
#pragma unroll
    for (int part = 0; part < Size / 8; part += 2) {
      Squares rows = loadSquares<true, true>(tile, k, 8 * part);
      addProduct<Type>(mixed.parts[part], weights, rows.pairs);
      addProduct<Type>(mixed.parts[part + 1], weights, rows.pairs + 2);
    }
  }
  return mixed;
}

/// weights . tile
template <FloatType Type, int Size>
DEVICE Strip<Size> mix(const Scores &weights, const Tile &tile) {
  return mixRows<Type, Size>(
      tile, [&](int k) { return packSquares<Type>(weights, k); });
}

/// The warp's rows of weights^T . tile
template <FloatType Type, int Size>
DEVICE Strip<Size> mixByColumns(const Tile &weights, const Tile &tile) {
  return mixRows<Type, Size>(tile, [&](int k) {
    return loadSquares<false, true>(weights, k, getFirstRow());
  });
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

/// Starts to copy a head's rows, and fills the rest of `Size` columns with
/// zeros.
template <int Size>
DEVICE void fetch(Tile &tile, const Operand &operand, Row head, int64_t rows,
                  int64_t size) {
  constexpr int kVectors = Size / 8;
  const uint16_t *first =
      &at<uint16_t>(operand.address, getOffset(operand, head));
#pragma unroll
  for (int start = 0; start < kShortLength * kVectors; start += kShortThreads) {
    int vector = start + __nvvm_read_ptx_sreg_tid_x();
    int row = vector / kVectors, column = vector % kVectors * 8;
    bool exists = row < rows && column < size;
    const uint16_t *source =
        exists ? first + row * operand.strides[2] + column : first;
    asm volatile("{ .reg .u64 from; cvta.to.global.u64 from, %1;"
                 "cp.async.cg.shared.global [%0], [from], 16, %2; }" ::"r"(
                     locate(tile, row, column)),
                 "l"(source), "r"(exists ? 16 : 0)
                 : "memory");
  }
}

DEVICE void awaitTiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

template <FloatType Type>
DEVICE void keep(Tile &tile, const Scores &strip) {
  forEachElement<kShortLength>([&](int part, int i) {
    if (i % 2 == 0)
      reinterpret_cast<uint32_t *>(&tile.rows[getRowOf(0)][getColumnOf(
          0, 0)])[getDistance(4 * i, 8 * part) / 4] =
          pack<Type>(strip.parts[part] + i);
  });
}

template <FloatType Type, int Size>
DEVICE void storeRows(const Operand &operand, Row head, int64_t rows,
                      int64_t size, const Strip<Size> &strip,
                      float factor = 1) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    head.position = getRowOf(i);
    uint32_t *first = &at<uint32_t>(
        operand.address, (getOffset(operand, head) + getColumnOf(0, 0)) / 2);
#pragma unroll
    for (int part = 0; part < Size / 8; ++part) {
      float pair[] = {strip.parts[part][i] * factor,
                      strip.parts[part][i + 1] * factor};
      if (head.position < rows && 8 * part < size)
        first[4 * part] = pack<Type>(pair);
    }
  }
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

DEVICE Row getFirstHead(const AttentionParameters &p) {
  auto block = static_cast<uint32_t>(__nvvm_read_ptx_sreg_ctaid_x());
  auto heads = static_cast<uint32_t>(p.queryHeads);
  return {block / heads, block % heads, 0};
}

/// Calls `body` with each of a thread's scores that exists, and with its place
/// in an operand like the bias.
template <typename Element, typename Body>
DEVICE void forEachScore(const Sequences &s, const Operand &operand, Row head,
                         Body body) {
  auto keys = static_cast<int>(s.keyLength);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int query = getRowOf(2 * half);
    Element *first = &at<Element>(
        operand.address,
        getOffset(operand, {head.batch, head.head, query}) + getColumnOf(0, 0));
    int left = query < s.queryLength ? keys - getColumnOf(0, 0) : 0;
    forEachElement<kShortLength>([&](int part, int i) {
      int distance = 8 * part + i % 2;
      if (i / 2 == half && distance < left)
        body(part, i, first[distance]);
    });
  }
}

/// Waits for the tiles, while the bias arrives. A hidden key has minus
/// infinity.
template <FloatType Type, int Size>
DEVICE Scores computeScores(const AttentionParameters &p, Row head,
                            const Tile &queries, const Tile &keys) {
  Half<Type> bias[kShortLength / 8][4] = {};
  if (p.bias.address)
    forEachScore<Half<Type>>(
        p.sequences, p.bias, head,
        [&](int part, int i, Half<Type> &term) { bias[part][i] = term; });
  awaitTiles();

  Scores scores = multiplyRows<Type, Size>(queries, keys);
  forEachElement<kShortLength>([&](int part, int i) {
    int query = getRowOf(i), end = static_cast<int>(p.sequences.keyLength);
    if (p.causal && query < end)
      end = query + 1;
    float &score = scores.parts[part][i];
    score = 8 * part + i % 2 < end - getColumnOf(0, 0)
                ? p.scale * score + static_cast<float>(bias[part][i])
                : -kInfinity;
  });
  return scores;
}

template <FloatType Type, int Size>
DEVICE void attend(const AttentionParameters &p) {
  static __attribute__((shared)) Tile queries, keys, values;
  const Sequences &s = p.sequences;
  Row head = getFirstHead(p);
  fetch<Size>(queries, p.query, head, s.queryLength, p.headSize);
  fetch<Size>(keys, p.key, head, s.keyLength, p.headSize);
  fetch<Size>(values, p.value, head, s.keyLength, p.valueSize);
  Scores scores = computeScores<Type, Size>(p, head, queries, keys);

  // A row that sees no key gives zeros.
  float largest[2] = {-__FLT_MAX__, -__FLT_MAX__}, total[2] = {};
  forEachElement<kShortLength>([&](int part, int i) {
    largest[i / 2] = __builtin_fmaxf(largest[i / 2], scores.parts[part][i]);
  });
  for (float &each : largest)
    each = findLargestInRow(each);
  forEachElement<kShortLength>([&](int part, int i) {
    total[i / 2] += scores.parts[part][i] =
        exp(scores.parts[part][i] - largest[i / 2]);
  });
  Strip<Size> result = mix<Type, Size>(scores, values);

  float inverse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sum = sumRow(total[half]);
    inverse[half] = sum == 0 ? 0 : 1 / sum;
    int query = getRowOf(2 * half);
    if (p.logSumExp && query < s.queryLength && getLane() % 4 == 0)
      getLogSumExp(p, head, query) = largest[half] + log(sum);
  }
  forEachElement<Size>(
      [&](int part, int i) { result.parts[part][i] *= inverse[i / 2]; });
  storeRows<Type>(p.result, head, s.queryLength, p.valueSize, result);
}

/// Stores the gradients of one head's rows, and returns that of its scores.
template <FloatType Type, int Size>
DEVICE Scores differentiateHead(const AttentionParameters &p, Row head) {
  static __attribute__((shared)) Tile queries, keys, values, resultGrad;
  const Sequences &s = p.sequences;
  fetch<Size>(queries, p.query, head, s.queryLength, p.headSize);
  fetch<Size>(keys, p.key, head, s.keyLength, p.headSize);
  fetch<Size>(values, p.value, head, s.keyLength, p.valueSize);
  fetch<Size>(resultGrad, p.resultGrad, head, s.queryLength, p.valueSize);
  // A spare row has no gradient, whatever its weights.
  float logSumExp[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int query = getRowOf(2 * half);
    logSumExp[half] = query < s.queryLength ? getLogSumExp(p, head, query) : 0;
  }
  Scores weights = computeScores<Type, Size>(p, head, queries, keys);
  Scores grads = multiplyRows<Type, Size>(resultGrad, values);

  float mean[2] = {};
  forEachElement<kShortLength>([&](int part, int i) {
    float &weight = weights.parts[part][i];
    weight = weight == -kInfinity ? 0 : exp(weight - logSumExp[i / 2]);
    mean[i / 2] += weight * grads.parts[part][i];
  });
  for (float &each : mean)
    each = sumRow(each);
  forEachElement<kShortLength>([&](int part, int i) {
    grads.parts[part][i] =
        (grads.parts[part][i] - mean[i / 2]) * weights.parts[part][i];
  });
  storeRows<Type>(p.queryGrad, head, s.queryLength, p.headSize,
                  mix<Type, Size>(grads, keys), p.scale);

  // From here on a warp has 16 keys, and needs what all warps have found.
  __syncthreads();
  keep<Type>(keys, grads);
  keep<Type>(values, weights);
  __syncthreads();
  storeRows<Type>(p.keyGrad, head, s.keyLength, p.headSize,
                  mixByColumns<Type, Size>(keys, queries), p.scale);
  storeRows<Type>(p.valueGrad, head, s.keyLength, p.valueSize,
                  mixByColumns<Type, Size>(values, resultGrad));
  __syncthreads();
  return grads;
}

template <FloatType Type, int Size>
DEVICE void differentiate(const AttentionParameters &p, int64_t groups) {
  const Sequences &s = p.sequences;
  Row first = getFirstHead(p);
  Scores sum;
  for (Row head = first; head.batch < s.batch; head.batch += groups) {
    Scores grads = differentiateHead<Type, Size>(p, head);
    forEachElement<kShortLength>(
        [&](int part, int i) { sum.parts[part][i] += grads.parts[part][i]; });
  }
  auto store = [&](int part, int i, auto &place) {
    place = sum.parts[part][i];
  };
  if (p.biasGrad.address && p.biasGrad.type == FloatType::F32)
    forEachScore<float>(s, p.biasGrad, first, store);
  else if (p.biasGrad.address)
    forEachScore<Half<Type>>(s, p.biasGrad, first, store);
}

#define DEFINE_KERNELS(NAME, TYPE, SIZE)                                       \
  KERNEL __attribute__((flatten, launch_bounds(kShortThreads, 4)))             \
  attend##NAME(const Parameters p) {                                           \
    attend<FloatType::TYPE, SIZE>(p.attention);                                \
  }                                                                            \
  KERNEL __attribute__((flatten, launch_bounds(kShortThreads, 3)))             \
  differentiate##NAME(const Parameters p) {                                    \
    differentiate<FloatType::TYPE, SIZE>(p.attention, p.groups);               \
  }
DEFINE_KERNELS(Bf16Narrow, BF16, 32)
DEFINE_KERNELS(Bf16Wide, BF16, 64)
DEFINE_KERNELS(F16Narrow, F16, 32)
DEFINE_KERNELS(F16Wide, F16, 64)

/// Has a thread for each element of the sum.
KERNEL sumGroups(const GroupSumParameters p) {
  int64_t count = p.heads * p.queries * p.keys;
  if (getThread() >= count)
    return;
  float sum = 0;
#pragma unroll 8
  for (int64_t group = 0; group < p.groups; ++group)
    sum += at<float>(p.source, group * count + getThread());
  Row row = getRow(getThread() / p.keys, p.heads, p.queries);
  store(p.target, getOffset(p.target, row) + getThread() % p.keys, sum);
}
