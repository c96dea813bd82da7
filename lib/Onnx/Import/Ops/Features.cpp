// The ops of ai.onnx.ml that prepare a table's columns for a network, as in the
// pipelines of scikit-learn.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// One row of features, or several.
static Array getRows(Node &n) {
  n.keepWhole();
  Array x = n.inputOfRankAtLeast(0, 1);
  if (rankOf(x) > 2)
    unsupported("its input has more than two axes");
  return x;
}

/// `list` holds a number for each column, or one for all.
static Array forEachColumn(Node &n, Array list, Array rows) {
  return n.broadcastTo(castLike(list, rows), shapeOf(rows));
}

static Array importScaler(Node &n) {
  Array x = getRows(n);
  if (!elementTypeOf(x).isF64())
    x = n.b.cast(x, n.b.getF32Type());
  return n.b.cast((x - forEachColumn(n, getFloatList(n, "offset"), x)) *
                      forEachColumn(n, getFloatList(n, "scale"), x),
                  n.b.getF32Type());
}

static Array importNormalizer(Node &n) {
  GraphBuilder &b = n.b;
  Array x = b.cast(getRows(n), b.getF32Type());
  int64_t axis = rankOf(x) - 1;
  StringRef kind = n.getChoice("norm", {"MAX", "L1", "L2"});
  Array norm = kind == "MAX" ? b.reduce(Reduction::Max, x, axis)
                             : b.sum(kind == "L1" ? abs(x) : square(x), axis);
  norm = where(equal(norm, 0), 1, norm);
  return x / b.unreduce(kind == "L2" ? sqrt(norm) : norm, shapeOf(x), axis);
}

static Array importImputer(Node &n) {
  Array x = getRows(n);
  if (!typeOf(x).isFloat()) {
    Array fills =
        n.b.extents(Shape(ArrayRef(n.getInts("imputed_value_int64s"))));
    Array missing =
        castLike(n.b.extent(n.getInt("replaced_value_int64", 0)), x);
    return where(equal(x, missing), forEachColumn(n, fills, x), x);
  }
  double missing = n.getFloat("replaced_value_float", 0);
  return where(std::isnan(missing) ? isNaN(x) : equal(x, missing),
               forEachColumn(n, getFloatList(n, "imputed_value_floats"), x), x);
}

static Array importBinarizer(Node &n) {
  n.keepWhole();
  Array x = n.input(0);
  Array wide = typeOf(x).isFloat() ? x : n.b.cast(x, n.b.getF64Type());
  return castLike(less(n.getFloat("threshold", 0), wide), x);
}

/// A lone row keeps an axis of rows.
static Array importFeatureExtractor(Node &n) {
  n.keepWhole();
  Array x = n.inputOfRankAtLeast(0, 1), columns = n.indices(1);
  if (rankOf(x) == 1)
    x = insertAxis(x, 0);
  return n.b.take(x, n.b.reshape(columns, typeOf(columns).getNumElements()),
                  rankOf(x) - 1);
}

void onnx_import::addFeatureRules(RuleTable &table) {
  table.add("ai.onnx.ml.Scaler", importScaler);
  table.add("ai.onnx.ml.Normalizer", importNormalizer);
  table.add("ai.onnx.ml.Imputer", importImputer);
  table.add("ai.onnx.ml.Binarizer", importBinarizer).flat();
  table.add("ai.onnx.ml.ArrayFeatureExtractor", importFeatureExtractor);
}
