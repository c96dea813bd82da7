#include "Heads.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

Array onnx_import::splitHeads(Node &n, Array x, int64_t heads) {
  if (rankOf(x) == 4)
    return x;
  if (rankOf(x) != 3 || heads < 1)
    reject("a tensor of shape {0} cannot be split into {1} heads",
           toString(shapeOf(x)), heads);
  ShapeRef shape = shapeOf(x);
  return moveAxis(
      n.reshape(x, {shape[0], shape[1], heads, floorDiv(shape[2], heads)}), 2,
      1);
}

Array onnx_import::mergeHeads(Array x) {
  ShapeRef shape = shapeOf(x);
  return x.getBuilder().reshape(moveAxis(x, 1, 2),
                                {shape[0], shape[2], shape[1] * shape[3]});
}

Array onnx_import::repeatHeads(Node &n, Array x, Extent heads) {
  Shape shape(shapeOf(x)), repeated = shape;
  if (shape[1] == heads)
    return x;
  repeated.insert(repeated.begin() + 2, floorDiv(heads, shape[1]));
  shape[1] = heads;
  return n.reshape(n.b.unreduce(x, repeated, 2), shape);
}

Array onnx_import::appendToCache(Node &n, int64_t cacheIndex, Array x) {
  return n.has(cacheIndex) ? concatenate(n, {n.input(cacheIndex, 4), x}, 2) : x;
}

Array onnx_import::getScores(Node &n, Array query, Array key) {
  Array scores = multiplyMatrices(
      n, query, moveAxis(repeatHeads(n, key, shapeOf(query)[1]), 3, 2));
  if (double scale = n.getFloat("scale", 0); scale != 0)
    return scores * scale;
  return scores *
         castLike(1 / sqrt(widen(n.b.extent(shapeOf(query)[3]))), scores);
}

Array onnx_import::capScores(Node &n, Array scores) {
  double cap = n.getFloat("softcap", 0);
  return cap != 0 ? cap * tanh(scores / cap) : scores;
}

Array onnx_import::attend(Node &n, Array probabilities, Array value) {
  return multiplyMatrices(n, castLike(probabilities, value),
                          repeatHeads(n, value, shapeOf(probabilities)[1]));
}

Array onnx_import::rotate(Node &n, Array x, Array cosines, Array sines) {
  GraphBuilder &b = n.b;
  Shape shape(shapeOf(x));
  Extent size = shape[3], pairs = shapeOf(cosines).back();
  n.requireAtMost(2 * pairs, size, "the count of elements that rotate");
  int64_t step =
      n.getFlag("interleaved") || n.getFlag("rotary_interleaved") ? 2 : 1;
  Array first = b.sliceAxis(x, 3, 0, pairs, step);
  Array second = b.sliceAxis(x, 3, step == 2 ? 1 : pairs, pairs, step);
  cosines = n.broadcastTo(insertAxis(cosines, 1), shapeOf(first));
  sines = n.broadcastTo(insertAxis(sines, 1), shapeOf(first));
  shape[3] = 2 * pairs;
  Array rotated = b.reshape(stack(n,
                                  {cosines * first - sines * second,
                                   sines * first + cosines * second},
                                  2 + step),
                            shape);
  if (shape[3] == size)
    return rotated;
  return concatenate(n, {rotated, b.sliceAxis(x, 3, shape[3], size - shape[3])},
                     3);
}

Array onnx_import::embedPositions(Node &n, int64_t cosIndex, Array positions,
                                  int64_t heads) {
  Array input = n.floats(0), x = splitHeads(n, input, heads);
  int64_t size = n.getInt("rotary_embedding_dim", 0);
  auto lookUp = [&](int64_t index) {
    n.markBuffer(index);
    Array table = positions ? n.b.take(n.input(index, 2), positions, 0)
                            : n.input(index, 3);
    Extent pairs = floorDiv(size > 0 ? size : shapeOf(x)[3], 2);
    return n.b.sliceAxis(table, 2, 0, min(pairs, shapeOf(table)[2]));
  };
  Array cosines = lookUp(cosIndex),
        y = rotate(n, x, cosines, lookUp(cosIndex + 1));
  return rankOf(input) == 3 ? mergeHeads(y) : y;
}
