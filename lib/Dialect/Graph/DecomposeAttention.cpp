// What attention and its gradient mean, in every form.

#include "Decompositions.h"

#include <cmath>

using namespace mlir;
using namespace headwater::graph;
using headwater::graph::detail::Results;
using headwater::graph::detail::widen;

namespace {

/// How the positions of queries or of keys are stored. The arithmetic is always
/// done on [sequence, position, head, element].
class Packing {
public:
  /// One sequence to a row, which is the working layout already.
  explicit Packing(GraphBuilder &b) : b(b) {}

  Packing(GraphBuilder &b, Value starts, Extent maxLength) : b(b) {
    Array bounds = b.cast(starts, b.getI64Type());
    Shape shape = {shapeOf(starts)[0] - 1, maxLength};
    Array begin = b.sliceAxis(bounds, 0, 0, shape[0]);
    lengths = b.sliceAxis(bounds, 0, 1, shape[0]) - begin;
    Array position = b.iota(shape, 1);
    Array isInside = less(position, b.broadcast(lengths, shape, 0));
    index = where(isInside, b.broadcast(begin, shape, 0) + position, -1);
  }

  /// The length of each sequence if they are packed, or null.
  Array getLengths() const { return lengths; }

  Array unpack(Value stored) const {
    if (!index)
      return b(stored);
    return b.take(b.reshape(stored, shapeOf(stored).drop_front()), index, 0,
                  Bounds::Skip);
  }

  Array pack(Array rows, ArrayType stored) const {
    if (!index)
      return rows;
    Array zeros = b.splat(0, stored.withShape(stored.getShape().drop_front()));
    return b.reshape(b.scatter(zeros, rows, index, {-1, 2, 3}, {0, 1},
                               Combiner::Assign, Bounds::Skip),
                     stored.getShape());
  }

private:
  GraphBuilder &b;
  Array lengths, index;
};

/// The three products of attention. Each takes two of an array by query, an
/// array by key and an array of scores, and gives the third.
class Products {
public:
  Products(GraphBuilder &b, Extent heads, Extent keyHeads)
      : b(b), heads(heads), keyHeads(keyHeads) {}

  Array getScores(Value queries, Value keys) const {
    return merge(b.matmul(split(queries, 2), label(kByQuery), keys, kByKey,
                          label(kScores)),
                 1);
  }

  Array getByQuery(Value scores, Value keys) const {
    return merge(b.matmul(split(scores, 1), label(kScores), keys, kByKey,
                          label(kByQuery)),
                 2);
  }

  Array getByKey(Value scores, Value queries) const {
    return b.matmul(split(scores, 1), label(kScores), split(queries, 2),
                    label(kByQuery), kByKey);
  }

private:
  /// A query head is a `Member` of the group that one key `Head` serves.
  enum Label : uint8_t { Batch, Head, Member, Query, Key, Element };
  static constexpr int64_t kByQuery[] = {Batch, Query, Head, Member, Element};
  static constexpr int64_t kByKey[] = {Batch, Key, Head, Element};
  static constexpr int64_t kScores[] = {Batch, Head, Member, Query, Key};

  Axes label(ArrayRef<int64_t> labels) const {
    Axes result(labels);
    if (heads == keyHeads)
      llvm::erase(result, Member);
    return result;
  }

  Array split(Value value, int64_t headAxis) const {
    Shape shape(shapeOf(value));
    if (heads != keyHeads) {
      shape[headAxis] = floorDiv(heads, keyHeads);
      shape.insert(shape.begin() + headAxis, keyHeads);
    }
    return b.reshape(value, shape);
  }

  Array merge(Value value, int64_t headAxis) const {
    Shape shape(shapeOf(value));
    if (heads != keyHeads)
      shape.erase(shape.begin() + headAxis);
    shape[headAxis] = heads;
    return b.reshape(value, shape);
  }

  GraphBuilder &b;
  Extent heads, keyHeads;
};

/// The forward pass up to the probabilities, which the gradient repeats.
template <typename Op>
struct Forward {
  Forward(GraphBuilder &b, Op op)
      : b(b), op(op), queryPacking(getPacking(op.getQueryStarts(), 0)),
        keyPacking(getPacking(op.getKeyStarts(), 1)),
        products(b, shapeOf(op.getQuery())[2], shapeOf(op.getKey())[2]),
        query(queryPacking.unpack(op.getQuery())),
        key(keyPacking.unpack(op.getKey())),
        value(keyPacking.unpack(op.getValue())),
        scores(appendSinks(hide(addBiases(getScaledScores())))),
        probabilities(b.sliceAxis(getProbabilities(), 3, 0, shapeOf(key)[1])),
        keep(op.getKeep()) {
    if (std::optional<int64_t> stream = op.getDropoutStream())
      keep = b.make<RandomMaskOp>(getBoolsLike(typeOf(probabilities)),
                                  op.getDropoutRatio(), *stream);
  }

  Array drop(Array input) const {
    return keep ? b.make<DropoutOp>(input, keep, Op(op).getDropoutRatio())
                : input;
  }

  /// In the type of the operands.
  Array narrow(Array input) const {
    return b.cast(input, elementTypeOf(query));
  }

  Array scale(Array input) {
    return op.getScale() == 1 ? input : input * op.getScale();
  }

  GraphBuilder &b;
  Op op;
  Packing queryPacking, keyPacking;
  Products products;
  Array query, key, value, scores, probabilities;
  Value keep;

private:
  Packing getPacking(Value starts, size_t side) {
    return starts ? Packing(b, starts, (*op.getMaxLengths())[side])
                  : Packing(b);
  }

  Array getScaledScores() {
    // The unscaled product could overflow float16.
    if (elementTypeOf(query).isF16())
      return widen(b, products.getScores(scale(query), key));
    return scale(widen(b, products.getScores(query, key)));
  }

  /// key - query, for the last two axes of `shape`.
  Array getDistance(ArrayRef<Extent> shape) {
    Array keys = b.iota(shape.take_back(2), 1);
    return keys - b.iota(shape.take_back(2), 0);
  }

  Array addBiases(Array sum) {
    ArrayRef<Extent> shape = shapeOf(sum);
    Type type = elementTypeOf(sum);
    if (Value bias = op.getBias())
      sum = sum + b.broadcastTo(b.cast(bias, type), shape);
    std::optional<ArrayRef<float>> slopes = op.getAlibiSlopes();
    if (!slopes)
      return sum;
    Array slope = b.constant(DenseElementsAttr::get(
        RankedTensorType::get(std::ssize(*slopes), b.getF32Type()), *slopes));
    Array distance = b.broadcastTo(b.cast(getDistance(shape), type), shape);
    return sum + distance * b.broadcast(b.cast(slope, type), shape, 1);
  }

  Array hide(Array input) {
    ArrayRef<Extent> shape = shapeOf(input);
    if (Value mask = op.getMask())
      input = where(b(mask), input, *op.getMaskValue());
    auto keepOnly = [&](Array isVisible, ArrayRef<int64_t> axes) {
      input = where(b.broadcast(isVisible, shape, axes), input, -INFINITY);
    };
    auto keepBefore = [&](Array lengths) {
      Shape rows = select(shape, {0, 3});
      Array ends = b.broadcast(lengths, rows, 0);
      keepOnly(less(b.iota(rows, 1), ends), {0, 3});
    };
    if (op.getCausal())
      keepOnly(lessOrEqual(getDistance(shape), 0), {2, 3});
    if (Value lengths = op.getKeyLengths())
      keepBefore(b.cast(lengths, b.getI64Type()));
    // An empty sequence sees one key of zeros, so that it yields no NaN.
    if (Array lengths = keyPacking.getLengths())
      keepBefore(max(lengths, 1));
    // A finite fill keeps NaN from a query that is left only padding.
    constexpr double far = -1e30;
    if (Value firsts = op.getFirstKeys()) {
      Array first = b.broadcast(b.cast(firsts, b.getI64Type()), shape, 0);
      input = where(lessOrEqual(first, b.iota(shape, 3)), input,
                    op.getZeroEmptyRows() ? -INFINITY : far);
    }
    std::optional<ArrayRef<Extent>> window = op.getWindow();
    if (!window)
      return input;
    auto isWithin = [&](Array distance, Extent reach) {
      Array limit = b.splatExtent(reach, typeOf(distance));
      return equal(limit, 0) | less(distance, limit);
    };
    Array distance = getDistance(shape);
    Array isNear = isWithin(-distance, window->front()) &
                   isWithin(distance, window->back());
    // It must not bring back a key of a query that is to give zeros.
    return where(b.broadcast(isNear, shape, {2, 3}), input,
                 op.getZeroEmptyRows() ? -INFINITY : far);
  }

  Array appendSinks(Array input) {
    if (!op.getSinks())
      return input;
    Shape shape(shapeOf(input));
    shape.back() = 1;
    Array sinks = b.cast(op.getSinks(), elementTypeOf(input));
    return b.concat({input, b.broadcast(sinks, shape, 1)}, 3);
  }

  Array getProbabilities() {
    constexpr int64_t axis = 3;
    if (!op.getZeroEmptyRows())
      return b.make<SoftmaxOp>(scores, axis, /*log=*/false);
    // A softmax is NaN just where the largest score is not finite. Such rows
    // are replaced beforehand as well, to keep NaN out of the gradient.
    Array largest = b.reduce(Reduction::Max, scores, axis);
    Array isFinite =
        b.unreduce(less(abs(largest), INFINITY), shapeOf(scores), axis);
    Array safe = where(isFinite, scores, 0);
    return where(isFinite, b.make<SoftmaxOp>(safe, axis, /*log=*/false), 0);
  }
};

} // namespace

Results headwater::graph::detail::expand(GraphBuilder &b, AttentionOp op) {
  Forward f(b, op);
  Array rows =
      f.products.getByQuery(f.narrow(f.drop(f.probabilities)), f.value);
  Array result = f.queryPacking.pack(rows, op.getResult().getType());
  return {result,
          b.cast(b.reduce(Reduction::LogSumExp, f.scores, 3), b.getF32Type())};
}

Results headwater::graph::detail::expand(GraphBuilder &b, AttentionGradOp op) {
  Forward f(b, op);
  Array p = f.probabilities;
  Array outputGrad = f.queryPacking.unpack(op.getOutputGrad());
  Array valueGrad = f.products.getByKey(f.narrow(f.drop(p)), outputGrad);

  Array pGrad = f.drop(widen(b, f.products.getScores(outputGrad, f.value)));
  Array scoreGrad =
      p * (pGrad - b.unreduce(b.sum(pGrad * p, 3), shapeOf(p), 3));
  if (Value mask = op.getMask())
    scoreGrad = where(b(mask), scoreGrad, 0);
  Array productGrad = f.narrow(f.scale(scoreGrad));
  Array queryGrad = f.products.getByQuery(productGrad, f.key);
  Array keyGrad = f.products.getByKey(productGrad, f.query);

  Results results = {f.queryPacking.pack(queryGrad, op.getQuery().getType()),
                     f.keyPacking.pack(keyGrad, op.getKey().getType()),
                     f.keyPacking.pack(valueGrad, op.getValue().getType())};
  if (Value biasGrad = op.getBiasGrad()) {
    Axes repeated;
    for (int64_t axis : {0, 1})
      if (shapeOf(biasGrad)[axis] != shapeOf(p)[axis])
        repeated.push_back(axis);
    Array sum = b.cast(b.sum(scoreGrad, repeated), elementTypeOf(biasGrad));
    results.push_back(b.reshape(sum, shapeOf(biasGrad)));
  }
  return results;
}
