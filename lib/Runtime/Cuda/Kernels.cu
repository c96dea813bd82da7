// The few kernels that go with library calls. They prepare what cuDNN reads,
// clear what it leaves unwritten, and stand in for what a library refuses.

#include "Gelu.cuh"

#include "headwater/Runtime/AttentionSeed.h"

using namespace headwater;
using namespace headwater::cuda;

KERNEL setToBiasAndAddend(const EpilogueParameters p) {
  Row element = getRow(getThread(), p.rows, p.columns);
  if (element.batch >= p.batch)
    return;
  int64_t offset = getOffset(p.result, element);
  float sum = p.bias ? load(p.result.type, p.bias, element.position) : 0;
  if (p.addend)
    sum += load(p.result.type, p.addend, offset);
  store(p.result, offset, sum);
}

/// Has a thread for each element.
KERNEL applyGelu(const GeluParameters p) {
  if (getThread() >= p.rows * p.columns)
    return;
  float x = load(p.result.type, p.result.address, getThread());
  store(p.gelu, getThread(), getGelu(x, p.isExact));
}

/// Has a block for each 32 columns of a part, whose warps share its rows.
KERNEL applyGeluSlope(const GeluParameters p) {
  constexpr int kWarps = kBuiltinThreads / kWarpSize, kAtOnce = 8;
  static_assert(kSummedRows % (kWarps * kAtOnce) == 0);
  __attribute__((shared)) static float sums[kWarps][kWarpSize];
  int lane = getThread() % kWarpSize, warp = getThread() / kWarpSize % kWarps;
  int64_t part = getBlock() / countChunks(p.columns),
          column = getBlock() % countChunks(p.columns) * kWarpSize + lane;
  float sum = 0;
  for (int first = warp * kAtOnce; first < kSummedRows && column < p.columns;
       first += kWarps * kAtOnce) {
    int64_t row = part * kSummedRows + first;
    float results[kAtOnce], inputs[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      int64_t offset = clamp(row + i, 0, p.rows - 1) * p.columns + column;
      results[i] = load(p.result.type, p.result.address, offset);
      inputs[i] = load(p.gelu.type, p.gelu.address, offset);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (row + i < p.rows) {
        float product = results[i] * getGeluSlope(inputs[i], p.isExact);
        store(p.result, (row + i) * p.columns + column, product);
        sum += product;
      }
  }
  sums[warp][lane] = sum;
  __syncthreads();
  if (!p.columnSums || warp > 0 || column >= p.columns)
    return;
  for (int other = 1; other < kWarps; ++other)
    sum += sums[other][lane];
  at<float>(p.columnSums, part * p.columns + column) = sum;
}

/// Has a thread for each element of the result.
KERNEL convolve(const ConvolutionParameters p) {
  const ConvolutionArray *arrays = p.geometry.arrays;
  const ConvolutionArray &result = arrays[p.geometry.result];
  if (getThread() >= result.count())
    return;
  convolveElement<double>(
      p.geometry, getThread(),
      [&](int part, int64_t offset) {
        return load(p.type, arrays[part].address, offset);
      },
      [&](int64_t offset, float value) {
        store({result.address, {}, p.type}, offset, value);
      });
}

//===----------------------------------------------------------------------===//
// Sequences
//===----------------------------------------------------------------------===//

/// Keeps the stream busy.
KERNEL pause(int64_t cycles) {
  int64_t end = __nvvm_read_ptx_sreg_clock64() + cycles;
  while (__nvvm_read_ptx_sreg_clock64() < end)
    continue;
}

/// Has a thread for each sequence, and one more.
KERNEL setUpAttention(const SetupParameters p) {
  const Sequences &s = p.sequences;
  int64_t batch = getThread();
  if (batch > s.batch)
    return;
  if (batch == 0 && p.seed) {
    at<uint64_t>(p.seed) =
        getAttentionSeed(at<Control>(p.control), p.dropoutStream);
    at<uint64_t>(p.seed, 2) = 0;
  }

  bool isEnd = batch == s.batch;
  Range queries = getRange(s, false, batch - isEnd);
  Range keys = getRange(s, true, batch - isEnd);
  if (!isEnd && p.keyLengths) {
    at<int32_t>(p.queryLengths, batch) = static_cast<int32_t>(queries.length);
    at<int32_t>(p.keyLengths, batch) = static_cast<int32_t>(keys.length);
  }
#pragma unroll
  for (int i = 0; i < kMaxRowOperands; ++i) {
    Range range = p.operands[i].ofKeys ? keys : queries;
    if (p.starts[i])
      at<int64_t>(p.starts[i], batch) =
          (range.begin + (isEnd ? range.length : 0)) *
          p.operands[i].operand.strides[2];
  }
}

/// The rows to clear before sequence `gap`, or after the last. A sequence whose
/// queries have no key, or whose keys have no query, is cleared with them.
DEVICE Range getGap(const Sequences &s, bool ofKeys, int64_t gap) {
  int64_t begin = 0;
  if (gap > 0) {
    Range last = getRange(s, ofKeys, gap - 1);
    bool isUsed = getRange(s, !ofKeys, gap - 1).length > 0;
    begin = last.begin + (isUsed ? last.length : 0);
  }
  int64_t end = ofKeys ? s.keyCapacity : s.queryCapacity;
  if (!s.queryStarts)
    end = gap == 0 ? 0 : (ofKeys ? s.keyLength : s.queryLength);
  else if (gap < s.batch)
    end = getRange(s, ofKeys, gap).begin;
  return {begin, end - begin};
}

/// Clears a share of a gap, with a warp for each position.
DEVICE void clearGap(const Sequences &s, const RowOperand &rows, int64_t gap) {
  using Vector = int __attribute__((vector_size(16)));
  constexpr int kWarps = kBuiltinThreads / kWarpSize;
  const Operand &operand = rows.operand;
  Range range = getGap(s, rows.ofKeys, gap);
  bool isAligned = operand.type != FloatType::F32 &&
                   (operand.address / 2 | operand.strides[0] |
                    operand.strides[1] | operand.strides[2] | rows.size) %
                           8 ==
                       0;
  int width = isAligned ? 8 : 1;
  auto size = static_cast<uint32_t>(rows.size);
  int thread = __nvvm_read_ptx_sreg_tid_x();
  for (int64_t i = __nvvm_read_ptx_sreg_ctaid_y() * kWarps + thread / kWarpSize;
       i < range.length;
       i += int64_t{__nvvm_read_ptx_sreg_nctaid_y()} * kWarps) {
    for (uint32_t j = thread % kWarpSize * width; j < rows.heads * size;
         j += kWarpSize * width) {
      int64_t offset =
          getOffset(operand, {gap - 1, j / size, range.begin + i}) + j % size;
      if (isAligned)
        at<Vector>(operand.address + 2 * offset) = Vector{};
      else
        store(operand, offset, 0);
    }
  }
}

/// Has a column of blocks for each sequence, and for one more.
KERNEL clearGaps(const GapParameters p) {
#pragma unroll
  for (const RowOperand &rows : p.operands)
    if (rows.operand.address)
      clearGap(p.sequences, rows, __nvvm_read_ptx_sreg_ctaid_x());
}

//===----------------------------------------------------------------------===//
// Attention without cuDNN
//
// A warp computes 32 adjacent elements of a row, and each score as it needs it.
//===----------------------------------------------------------------------===//

namespace {
/// What a thread computes: one element of a row within its sequence.
struct Task {
  Row row;
  int64_t element;
};

/// A query of one head, and a key of its sequence.
struct Pair {
  Row query;
  int64_t key;
};

struct PairGradient {
  /// The probability after dropout.
  float weight;
  float scoreGrad;
};
} // namespace

DEVICE Task getTask(int64_t heads, int64_t positions, int64_t size) {
  int64_t width = countChunks(size) * kWarpSize;
  return {getRow(getThread() / width, heads, positions), getThread() % width};
}

/// Computed by the whole warp.
DEVICE float dot(const Operand &lhs, Row lhsRow, const Operand &rhs, Row rhsRow,
                 int64_t size) {
  float sum = 0;
  for (int64_t i = getThread() % kWarpSize; i < size; i += kWarpSize)
    sum += load(lhs, lhsRow, i) * load(rhs, rhsRow, i);
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2)
    sum += __nvvm_shfl_sync_bfly_f32(~0U, sum, lanes, kWarpSize - 1);
  return sum;
}

/// Where a row of a sequence lies in its operand.
DEVICE Row locate(const AttentionParameters &p, bool ofKeys, Row row) {
  row.position += getRange(p.sequences, ofKeys, row.batch).begin;
  return row;
}

DEVICE Row locateKey(const AttentionParameters &p, Pair pair) {
  int64_t head = pair.query.head / (p.queryHeads / p.keyHeads);
  return locate(p, true, {pair.query.batch, head, pair.key});
}

DEVICE bool exists(const AttentionParameters &p, bool ofKeys, Row row) {
  return row.batch < p.sequences.batch &&
         row.position < getRange(p.sequences, ofKeys, row.batch).length;
}

DEVICE Pair getFirstPair(const AttentionParameters &p, Row query) {
  bool hides = p.windowBefore != 0 && query.position >= p.windowBefore;
  return {query, hides ? query.position - p.windowBefore + 1 : 0};
}

DEVICE bool isVisible(const AttentionParameters &p, Pair pair) {
  return pair.key >= getFirstPair(p, pair.query).key &&
         (p.windowAfter == 0 ||
          pair.key < pair.query.position + p.windowAfter) &&
         exists(p, false, pair.query) &&
         exists(p, true, {pair.query.batch, 0, pair.key}) &&
         (!p.causal || pair.key <= pair.query.position);
}

DEVICE int64_t getRowNumber(const AttentionParameters &p, Row query) {
  return (query.batch * p.queryHeads + query.head) * p.sequences.queryLength +
         query.position;
}

DEVICE float getScore(const AttentionParameters &p, Pair pair) {
  float score = p.scale * dot(p.query, locate(p, false, pair.query), p.key,
                              locateKey(p, pair), p.headSize);
  if (p.bias.address)
    score += load(p.bias, pair.query, pair.key);
  if (p.alibiSlopes)
    score += at<float>(p.alibiSlopes, pair.query.head) *
             static_cast<float>(pair.key - pair.query.position);
  return score;
}

DEVICE float getDropoutFactor(const AttentionParameters &p, Pair pair) {
  if (p.dropoutRatio == 0)
    return 1;
  return getDropoutFactor(
      getAttentionSeed(at<Control>(p.control), p.dropoutStream),
      getRowNumber(p, pair.query) * p.sequences.keyLength + pair.key,
      p.dropoutRatio);
}

DEVICE PairGradient getGradient(const AttentionParameters &p, Pair pair) {
  if (!isVisible(p, pair))
    return {};
  float score = getScore(p, pair);
  if (score == -kInfinity)
    return {};
  float probability =
      exp(score - at<float>(p.logSumExp, getRowNumber(p, pair.query)));
  float factor = getDropoutFactor(p, pair);
  Row query = locate(p, false, pair.query);
  float weightGrad =
      dot(p.resultGrad, query, p.value, locateKey(p, pair), p.valueSize);
  float mean = dot(p.resultGrad, query, p.result, query, p.valueSize);
  return {probability * factor, probability * (factor * weightGrad - mean)};
}

DEVICE void storeRow(const AttentionParameters &p, bool ofKeys,
                     const Operand &operand, int64_t size, Task task,
                     float value) {
  if (task.element < size)
    store(operand,
          getOffset(operand, locate(p, ofKeys, task.row)) + task.element,
          value);
}

/// Zero for a thread beyond the end of the row.
DEVICE float loadRow(const Operand &operand, Row row, int64_t size, Task task) {
  return task.element < size ? load(operand, row, task.element) : 0;
}

KERNEL attend(const AttentionParameters p) {
  Task task = getTask(p.queryHeads, p.sequences.queryLength, p.valueSize);
  if (!exists(p, false, task.row))
    return;
  float largest = -kInfinity, total = 0, sum = 0;
  for (Pair pair = getFirstPair(p, task.row); isVisible(p, pair); ++pair.key) {
    float score = getScore(p, pair);
    if (score == -kInfinity)
      continue;
    float next = __builtin_fmaxf(largest, score);
    float rescale = exp(largest - next), weight = exp(score - next);
    total = total * rescale + weight;
    sum = sum * rescale +
          weight * getDropoutFactor(p, pair) *
              loadRow(p.value, locateKey(p, pair), p.valueSize, task);
    largest = next;
  }
  storeRow(p, false, p.result, p.valueSize, task, total == 0 ? 0 : sum / total);
  if (p.logSumExp && task.element == 0)
    at<float>(p.logSumExp, getRowNumber(p, task.row)) = largest + log(total);
}

KERNEL computeQueryGrad(const AttentionParameters p) {
  Task task = getTask(p.queryHeads, p.sequences.queryLength, p.headSize);
  if (!exists(p, false, task.row))
    return;
  float sum = 0;
  for (Pair pair = getFirstPair(p, task.row); isVisible(p, pair); ++pair.key)
    sum += getGradient(p, pair).scoreGrad *
           loadRow(p.key, locateKey(p, pair), p.headSize, task);
  storeRow(p, false, p.queryGrad, p.headSize, task, p.scale * sum);
}

KERNEL computeKeyAndValueGrads(const AttentionParameters p) {
  Task task = getTask(p.keyHeads, p.sequences.keyLength,
                      p.headSize > p.valueSize ? p.headSize : p.valueSize);
  if (!exists(p, true, task.row))
    return;
  int64_t group = p.queryHeads / p.keyHeads;
  float keySum = 0, valueSum = 0;
  for (int64_t head = 0; head < group; ++head) {
    for (Row query = {task.row.batch, task.row.head * group + head, 0};
         exists(p, false, query); ++query.position) {
      PairGradient gradient = getGradient(p, {query, task.row.position});
      Row row = locate(p, false, query);
      keySum += gradient.scoreGrad * loadRow(p.query, row, p.headSize, task);
      valueSum +=
          gradient.weight * loadRow(p.resultGrad, row, p.valueSize, task);
    }
  }
  storeRow(p, true, p.keyGrad, p.headSize, task, p.scale * keySum);
  storeRow(p, true, p.valueGrad, p.valueSize, task, valueSum);
}

/// Has a warp for each element.
KERNEL computeBiasGrad(const AttentionParameters p) {
  const Sequences &s = p.sequences;
  int64_t warp = getThread() / kWarpSize, key = warp % s.keyLength;
  Row row = getRow(warp / s.keyLength, p.biasSizes[1], p.biasSizes[2]);
  if (row.batch >= p.biasSizes[0])
    return;
  int64_t heads = p.queryHeads / p.biasSizes[1];
  int64_t queries = s.queryLength / p.biasSizes[2];
  float sum = 0;
  for (int64_t i = 0; i < s.batch / p.biasSizes[0] * heads * queries; ++i) {
    Row along = getRow(i, heads, queries);
    Row query = {row.batch + along.batch, row.head + along.head,
                 row.position + along.position};
    sum += getGradient(p, {query, key}).scoreGrad;
  }
  if (getThread() % kWarpSize == 0)
    store(p.biasGrad, getOffset(p.biasGrad, row) + key, sum);
}
