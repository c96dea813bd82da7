// Ops that read a shape, or give the same elements another one.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static Array importShape(Node &n) {
  ShapeRef shape = shapeOf(n.input(0));
  int64_t rank = std::ssize(shape);
  auto resolve = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  return n.b.extents(select(shape, getRange(resolve(n.getInt("start", 0)),
                                            resolve(n.getInt("end", rank)))));
}

static Array importReshape(Node &n) {
  Array x = n.input(0);
  SmallVector<Array> items = n.items(1, "shape");
  Extent size = typeOf(x).getNumElements();

  // A size that follows from the inputs' shapes is not a 0 that means "copy".
  SmallVector<std::optional<Extent>> sizes;
  for (auto [axis, item] : llvm::enumerate(items)) {
    std::optional<Shape> known = n.evaluate(item);
    sizes.push_back(known ? std::optional(known->front()) : std::nullopt);
    if (n.getFlag("allowzero") || (known && known->front() != 0))
      continue;
    if (axis < shapeOf(x).size())
      item = where(equal(item, 0), n.b.extent(shapeOf(x)[axis]), item);
    else if (known)
      reject("a 0 copies axis {0}, but the input's shape is {1}", axis,
             toString(shapeOf(x)));
    if (known)
      sizes.back() = shapeOf(x)[axis];
  }
  auto *inferred = llvm::find(sizes, Extent(-1));
  if (llvm::count(sizes, Extent(-1)) > 1)
    reject("the new shape has more than one -1");

  Shape shape;
  for (auto [item, known] : llvm::zip(items, sizes)) {
    if (&known == inferred) {
      shape.push_back(1);
    } else if (known || inferred != sizes.end()) {
      shape.push_back(n.toExtent(item));
    } else {
      // Whichever size is -1 makes the product negative.
      Array all = n.b.extent(-1);
      for (Array other : items)
        all = all * other;
      shape.push_back(
          n.toExtent(where(less(item, 0), n.b.extent(size) / all, item)));
    }
  }
  if (inferred != sizes.end())
    shape[inferred - sizes.begin()] = floorDiv(size, product(shape));
  return n.reshape(x, shape);
}

static Array importFlatten(Node &n) {
  Array x = n.input(0);
  int64_t axis = n.getInt("axis", 1);
  if (axis != rankOf(x))
    axis = normalizeAxis(axis, rankOf(x));
  return n.b.reshape(x, {product(shapeOf(x).take_front(axis)),
                         product(shapeOf(x).drop_front(axis))});
}

static Array importSqueeze(Node &n) {
  Array x = n.input(0);
  Axes axes = normalizeAxes(n.getConstants(1, "axes"), rankOf(x));
  if (axes.empty())
    for (int64_t axis : llvm::seq(rankOf(x)))
      if (n.getExampleValue(shapeOf(x)[axis]) == 1)
        axes.push_back(axis);
  for (int64_t axis : axes)
    n.equate(shapeOf(x)[axis], 1, "an axis that is squeezed");
  return n.b.reshape(x, select(shapeOf(x), getAxes(rankOf(x), axes)));
}

static Array importUnsqueeze(Node &n) {
  Array x = n.input(0);
  Axes axes = n.getConstants(1, "axes");
  if (!n.has(1) && !n.has("axes"))
    reject("it is given no axes");
  axes = normalizeAxes(axes, rankOf(x) + std::ssize(axes));
  llvm::sort(axes);
  Shape shape(shapeOf(x));
  for (int64_t axis : axes)
    shape.insert(shape.begin() + axis, 1);
  return n.b.reshape(x, shape);
}

static Array importTranspose(Node &n) {
  Array x = n.input(0);
  Axes permutation = n.getInts("perm");
  if (!n.has("perm"))
    permutation = llvm::to_vector<4>(llvm::reverse(llvm::seq(rankOf(x))));
  if (std::ssize(permutation) != rankOf(x))
    reject("`perm` has {0} axes, but the input has the shape {1}",
           permutation.size(), toString(shapeOf(x)));
  return n.b.transpose(x, normalizeAxes(permutation, rankOf(x)));
}

static Array importExpand(Node &n) {
  Array x = n.input(0);
  return n.stretch(x, n.join(shapeOf(x), n.getExtents(1)));
}

static Array importTile(Node &n) {
  Array x = n.input(0);
  Shape repeats = n.getExtents(1), repeated, shape;
  if (std::ssize(repeats) != rankOf(x))
    reject("it has {0} repeats for the shape {1}", repeats.size(),
           toString(shapeOf(x)));
  Axes newAxes;
  for (auto [times, extent] : llvm::zip(repeats, shapeOf(x))) {
    if (times != 1) {
      newAxes.push_back(std::ssize(repeated));
      repeated.push_back(times);
    }
    repeated.push_back(extent);
    shape.push_back(times * extent);
  }
  return n.b.reshape(n.b.unreduce(x, repeated, newAxes), shape);
}

static Extent getBlockSize(Node &n) {
  if (n.getInt("blocksize") < 1)
    reject("the block size is {0}", n.getInt("blocksize"));
  return n.getInt("blocksize");
}

static Array importDepthToSpace(Node &n) {
  Array x = n.input(0, 4);
  ShapeRef in = shapeOf(x);
  Extent block = getBlockSize(n), depth = floorDiv(in[1], block * block);
  Array moved =
      n.getChoice("mode", {"DCR", "CRD"}) == "DCR"
          ? n.b.transpose(
                n.reshape(x, {in[0], block, block, depth, in[2], in[3]}),
                {0, 3, 4, 1, 5, 2})
          : n.b.transpose(
                n.reshape(x, {in[0], depth, block, block, in[2], in[3]}),
                {0, 1, 4, 2, 5, 3});
  return n.b.reshape(moved, {in[0], depth, in[2] * block, in[3] * block});
}

static Array importSpaceToDepth(Node &n) {
  Array x = n.input(0, 4);
  ShapeRef in = shapeOf(x);
  Extent block = getBlockSize(n);
  Extent height = floorDiv(in[2], block), width = floorDiv(in[3], block);
  Array blocks = n.reshape(x, {in[0], in[1], height, block, width, block});
  Axes order = n.getChoice("mode", {"DCR", "CRD"}) == "DCR"
                   ? Axes{0, 3, 5, 1, 2, 4}
                   : Axes{0, 1, 3, 5, 2, 4};
  return n.b.reshape(n.b.transpose(blocks, order),
                     {in[0], in[1] * block * block, height, width});
}

void onnx_import::addShapeRules(RuleTable &table) {
  table.add("Shape", importShape).flat();
  table
      .add("Size",
           [](Node &n) {
             return n.b.extent(typeOf(n.input(0)).getNumElements());
           })
      .flat();
  table.add("Reshape", importReshape);
  table.add("Flatten", importFlatten);
  table.add("Squeeze", importSqueeze)
      .note("Without `axes`, a dynamic axis stays unless it is 1 in the data");
  table.add("Unsqueeze", importUnsqueeze);
  table.add("Transpose", importTranspose);
  table.add("Expand", importExpand);
  table.add("Tile", importTile);
  table.add("DepthToSpace", importDepthToSpace);
  table.add("SpaceToDepth", importSpaceToDepth);
}
