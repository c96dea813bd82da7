// Library calls as Program.fbs defines them, one row at a time.

#include "headwater/Runtime/Host/Reference.h"

#include "headwater/Runtime/AttentionSeed.h"
#include "headwater/Runtime/KernelAbi.h"

#include <algorithm>
#include <limits>
#include <numbers>

using namespace headwater;

static constexpr float kInfinity = std::numeric_limits<float>::infinity();

namespace {
using Index = std::array<int64_t, 3>;
} // namespace

static int64_t getOffset(const BoundView &view, Index index) {
  return index[0] * view.strides[0] + index[1] * view.strides[1] +
         index[2] * view.strides[2];
}

/// Calls `body` with each index below `sizes`.
template <typename Body>
static void forEachIndex(Index sizes, Body body) {
  for (int64_t i = 0; i < sizes[0]; ++i)
    for (int64_t j = 0; j < sizes[1]; ++j)
      for (int64_t k = 0; k < sizes[2]; ++k)
        body(Index{i, j, k});
}

void headwater::runReference(const BoundMatmul &op) {
  forEachIndex({op.batch, op.m, op.n}, [&](Index index) {
    auto [batch, row, column] = index;
    float sum = 0;
    for (int64_t k = 0; k < op.k; ++k)
      sum += loadElement(op.operandType, op.lhs.address,
                         getOffset(op.lhs, {batch, row, k})) *
             loadElement(op.operandType, op.rhs.address,
                         getOffset(op.rhs, {batch, k, column}));
    sum *= op.scale;
    int64_t offset = getOffset(op.result, index);
    if (op.bias)
      sum += loadElement(op.resultType, op.bias, column);
    if (op.addend)
      sum += loadElement(op.resultType, op.addend, offset);
    storeElement(op.resultType, op.result.address, offset, sum);
  });
  runReferenceGelu(op);
}

/// What a gelu multiplies `x` by, and the derivative of that.
static std::pair<double, double> getGeluGate(double x, bool isExact) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  if (isExact)
    return {std::erfc(-x / sqrt2) / 2,
            std::exp(-x * x / 2) * inv_sqrtpi / sqrt2};
  constexpr double linear = sqrt2 * inv_sqrtpi, cubic = linear * 0.044715;
  double curve = std::tanh(x * (linear + cubic * x * x));
  return {(1 + curve) / 2,
          (1 - curve * curve) * (linear + 3 * cubic * x * x) / 2};
}

void headwater::runReferenceGelu(const BoundMatmul &op) {
  if (!op.gelu && !op.slopeAt)
    return;
  for (int64_t i = 0; i < op.batch * op.m * op.n; ++i) {
    float result = loadElement(op.resultType, op.result.address, i);
    double x = op.gelu ? result : loadElement(op.resultType, op.slopeAt, i);
    auto [gate, rise] = getGeluGate(x, op.exactGelu);
    result =
        static_cast<float>(op.gelu ? x * gate : result * (gate + x * rise));
    storeElement(op.resultType, op.gelu ? op.gelu : op.result.address, i,
                 result);
    if (op.columnSums) {
      int64_t row = i / op.n;
      float &sum = reinterpret_cast<float *>(
          op.columnSums)[row / kSummedRows * op.n + i % op.n];
      sum = row % kSummedRows == 0 ? result : sum + result;
    }
  }
}

void headwater::runReference(const BoundConvolution &op) {
  const ConvolutionArray &result = op.arrays[op.result];
  for (int64_t number = 0; number < result.count(); ++number)
    convolveElement<double>(
        op, number,
        [&](int part, int64_t offset) {
          return loadElement(op.dtype, op.arrays[part].address, offset);
        },
        [&](int64_t offset, float value) {
          storeElement(op.dtype, result.address, offset, value);
        });
}

namespace {
/// A float32 copy of an operand of attention: rows by [batch, head, position].
class Rows {
public:
  /// Rows of zeros.
  Rows(Index sizes, int64_t width)
      : sizes(sizes), width(width),
        elements(sizes[0] * sizes[1] * sizes[2] * width) {}

  /// Stays zero if the view is absent.
  Rows(Index sizes, int64_t width, DType dtype, const BoundView &view)
      : Rows(sizes, width) {
    if (view)
      forEachElement(view, [&](float &element, int64_t offset) {
        element = loadElement(dtype, view.address, offset);
      });
  }

  void store(DType dtype, const BoundView &view) {
    forEachElement(view, [&](float element, int64_t offset) {
      storeElement(dtype, view.address, offset, element);
    });
  }

  /// An axis of size 1 is broadcast.
  std::span<float> operator[](Index index) {
    int64_t row = 0;
    for (size_t axis = 0; axis < index.size(); ++axis)
      row = row * sizes[axis] + (sizes[axis] == 1 ? 0 : index[axis]);
    return std::span(elements).subspan(row * width, width);
  }

private:
  template <typename Body>
  void forEachElement(const BoundView &view, Body body) {
    forEachIndex(sizes, [&](Index index) {
      std::span<float> row = (*this)[index];
      for (int64_t i = 0; i < width; ++i)
        body(row[i], getOffset(view, index) + i);
    });
  }

  Index sizes;
  int64_t width;
  std::vector<float> elements;
};

/// The positions that one sequence of the batch takes up.
struct Sequence {
  int64_t begin, length;
};

/// One query, and the keys that it sees.
struct QueryRow {
  /// Its batch, head and position within its sequence.
  Index logical;
  /// Where it and its first key lie in the operands.
  Index query, firstKey;
  int64_t keyCount;

  Index getKey(int64_t key) const {
    return {firstKey[0], firstKey[1], firstKey[2] + key};
  }
};

class ReferenceAttention {
public:
  explicit ReferenceAttention(const BoundAttention &op)
      : op(op), rowSizes{op.batch, op.queryHeads, op.queryLength},
        querySizes(op.isPacked() ? Index{1, op.queryHeads, op.queryCapacity}
                                 : rowSizes),
        keySizes(op.isPacked() ? Index{1, op.keyHeads, op.keyCapacity}
                               : Index{op.batch, op.keyHeads, op.keyLength}),
        query(querySizes, op.headSize, op.dtype, op.query),
        key(keySizes, op.headSize, op.dtype, op.key),
        value(keySizes, op.valueSize, op.dtype, op.value) {}

  void runForward();
  void runBackward();

private:
  template <typename Body>
  void forEachQuery(Body body);
  Sequence getSequence(DevicePointer starts, int64_t batch, int64_t bound,
                       int64_t capacity) const;
  std::vector<float> getScores(const QueryRow &row);
  /// What dropout multiplies a probability by.
  float getDropoutFactor(const QueryRow &row, int64_t keyIndex) const;
  int64_t getRowNumber(const QueryRow &row) const {
    return (row.logical[0] * op.queryHeads + row.logical[1]) * op.queryLength +
           row.logical[2];
  }

  const BoundAttention &op;
  Index rowSizes, querySizes, keySizes;
  Rows query, key, value;
};
} // namespace

static float dot(std::span<const float> lhs, std::span<const float> rhs) {
  float sum = 0;
  for (size_t i = 0; i < lhs.size(); ++i)
    sum += lhs[i] * rhs[i];
  return sum;
}

/// target += factor * source
static void accumulate(std::span<float> target, float factor,
                       std::span<const float> source) {
  for (size_t i = 0; i < target.size(); ++i)
    target[i] += factor * source[i];
}

static int64_t loadCount(DevicePointer counts, int64_t index) {
  return reinterpret_cast<const int32_t *>(counts)[index];
}

Sequence ReferenceAttention::getSequence(DevicePointer starts, int64_t batch,
                                         int64_t bound,
                                         int64_t capacity) const {
  if (!op.isPacked())
    return {0, bound};
  int64_t begin = std::clamp<int64_t>(loadCount(starts, batch), 0, capacity);
  int64_t end = std::clamp(loadCount(starts, batch + 1), begin, capacity);
  return {begin, std::min(end - begin, bound)};
}

template <typename Body>
void ReferenceAttention::forEachQuery(Body body) {
  forEachIndex(rowSizes, [&](Index logical) {
    auto [batch, head, position] = logical;
    Sequence queries =
        getSequence(op.queryStarts, batch, op.queryLength, op.queryCapacity);
    Sequence keys =
        getSequence(op.keyStarts, batch, op.keyLength, op.keyCapacity);
    if (position >= queries.length)
      return;
    int64_t keyCount = keys.length;
    if (op.keyLengths)
      keyCount =
          std::clamp<int64_t>(loadCount(op.keyLengths, batch), 0, keyCount);
    if (op.causal)
      keyCount = std::min(keyCount, position + 1);
    if (op.windowAfter != 0)
      keyCount = std::min(keyCount, position + op.windowAfter);
    int64_t keyHead = head / (op.queryHeads / op.keyHeads);
    body(QueryRow{logical,
                  {batch, head, queries.begin + position},
                  {batch, keyHead, keys.begin},
                  keyCount});
  });
}

std::vector<float> ReferenceAttention::getScores(const QueryRow &row) {
  std::vector<float> scores(row.keyCount);
  for (int64_t i = 0; i < row.keyCount; ++i) {
    scores[i] = op.scale * dot(query[row.query], key[row.getKey(i)]);
    if (op.bias)
      scores[i] += loadElement(op.biasType, op.bias.address,
                               getOffset(op.bias, row.logical) + i);
    if (!op.alibiSlopes.empty())
      scores[i] += op.alibiSlopes[row.logical[1]] *
                   static_cast<float>(i - row.logical[2]);
    if (op.windowBefore != 0 && row.logical[2] - i >= op.windowBefore)
      scores[i] = -kInfinity;
  }
  return scores;
}

float ReferenceAttention::getDropoutFactor(const QueryRow &row,
                                           int64_t keyIndex) const {
  if (op.dropoutRatio == 0)
    return 1;
  const auto &control = *reinterpret_cast<const Control *>(op.control);
  return headwater::getDropoutFactor(
      getAttentionSeed(control, op.dropoutStream),
      getRowNumber(row) * op.keyLength + keyIndex, op.dropoutRatio);
}

static float getLogSumExp(std::span<const float> scores) {
  float largest = -kInfinity, sum = 0;
  for (float score : scores)
    largest = std::max(score, largest);
  if (largest == -kInfinity)
    return largest;
  for (float score : scores)
    sum += std::exp(score - largest);
  return largest + std::log(sum);
}

/// A query that sees no key attends to nothing.
static float getProbability(float score, float logSumExp) {
  return score == -kInfinity ? 0 : std::exp(score - logSumExp);
}

void ReferenceAttention::runForward() {
  Rows result(querySizes, op.valueSize);
  forEachQuery([&](const QueryRow &row) {
    std::vector<float> scores = getScores(row);
    float logSumExp = getLogSumExp(scores);
    if (op.logSumExp)
      storeElement(DType::F32, op.logSumExp, getRowNumber(row), logSumExp);
    // Beside a huge bias, the log-sum-exp loses the count of the keys.
    double total = 0;
    for (float score : scores)
      total += getProbability(score, logSumExp);
    for (int64_t i = 0; total != 0 && i < row.keyCount; ++i)
      accumulate(result[row.query],
                 getProbability(scores[i], logSumExp) /
                     static_cast<float>(total) * getDropoutFactor(row, i),
                 value[row.getKey(i)]);
  });
  result.store(op.dtype, op.result);
}

void ReferenceAttention::runBackward() {
  Rows result(querySizes, op.valueSize, op.dtype, op.result);
  Rows resultGrad(querySizes, op.valueSize, op.dtype, op.resultGrad);
  Rows queryGrad(querySizes, op.headSize), keyGrad(keySizes, op.headSize);
  Rows valueGrad(keySizes, op.valueSize);
  Index biasSizes = rowSizes;
  for (size_t axis = 0; axis < biasSizes.size(); ++axis)
    if (op.bias.strides[axis] == 0)
      biasSizes[axis] = std::min<int64_t>(biasSizes[axis], 1);
  Rows biasGrad(biasSizes, op.keyLength);

  forEachQuery([&](const QueryRow &row) {
    std::vector<float> scores = getScores(row);
    float logSumExp = loadElement(DType::F32, op.logSumExp, getRowNumber(row));
    std::span<float> grad = resultGrad[row.query];
    float mean = dot(grad, result[row.query]);
    for (int64_t i = 0; i < row.keyCount; ++i) {
      Index at = row.getKey(i);
      float probability = getProbability(scores[i], logSumExp);
      float factor = getDropoutFactor(row, i);
      float scoreGrad = probability * (factor * dot(grad, value[at]) - mean);
      accumulate(valueGrad[at], probability * factor, grad);
      accumulate(queryGrad[row.query], op.scale * scoreGrad, key[at]);
      accumulate(keyGrad[at], op.scale * scoreGrad, query[row.query]);
      biasGrad[row.logical][i] += scoreGrad;
    }
  });
  queryGrad.store(op.dtype, op.queryGrad);
  keyGrad.store(op.dtype, op.keyGrad);
  valueGrad.store(op.dtype, op.valueGrad);
  if (op.biasGrad)
    biasGrad.store(op.biasGradType, op.biasGrad);
}

void headwater::runReference(const BoundAttention &op) {
  ReferenceAttention attention(op);
  if (op.isBackward())
    attention.runBackward();
  else
    attention.runForward();
}
