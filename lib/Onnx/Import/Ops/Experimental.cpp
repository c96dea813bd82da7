// The ops that ONNX called experimental, and dropped with opset 10. Converters
// from Core ML, Caffe and Keras wrote them.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static Array importImageScaler(Node &n) {
  Array x = n.inputOfRankAtLeast(0, 2);
  Array y = n.floats(0) * n.getFloat("scale", 1);
  return n.getFloats("bias").empty()
             ? y
             : y + alongAxis(n, getFloatList(n, "bias"), x, 1);
}

/// The border is left, top, right and bottom. If there is a `scale`, it is the
/// height and the width that are kept.
static Array importCrop(Node &n) {
  Array x = n.input(0, 4);
  Axes border = n.getInts("border"), sizes = n.getInts("scale");
  auto isSize = [](int64_t size) { return size >= 0 && size <= INT32_MAX; };
  if (border.size() != 4 || (!sizes.empty() && sizes.size() != 2) ||
      !llvm::all_of(llvm::concat<int64_t>(border, sizes), isSize))
    reject("`border` must hold four sizes, and `scale` two");
  for (int64_t i : {0, 1}) {
    Extent length = shapeOf(x)[2 + i], start = border[1 - i];
    n.requireAtMost(start + (sizes.empty() ? border[3 - i] : sizes[i]), length,
                    "what it crops");
    x = n.b.sliceAxis(x, 2 + i, start,
                      sizes.empty() ? length - start - border[3 - i]
                                    : sizes[i]);
  }
  return x;
}

void onnx_import::addExperimentalRules(RuleTable &table) {
  for (StringRef name : {"Affine", "ParametricSoftplus", "ScaledTanh"})
    table.add(name, importActivation);
  table.add("Scale",
            [](Node &n) { return n.floats(0) * n.getFloat("scale", 1); });
  table.add("ImageScaler", importImageScaler);
  table.add("Crop", importCrop);
  table.add("DynamicSlice",
            [](Node &n) { return n.importAs("Slice", n.values()); });
}
