// Makes the shapes of a node's inputs agree, where only run time could show
// that they do.

#include "Importer.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

bool Node::areEqual(Extent lhs, Extent rhs) const {
  return importer.facts.areEqual(lhs, rhs);
}

Array Node::refine(Array array) { return importer.refine(array); }

/// Whether `extent` is the smaller of `bounded` and a limit, and that limit.
static std::optional<Extent> getLimitOn(Extent bounded, Extent extent) {
  const ExtentAtom *atom = extent.getAtom();
  if (!atom || atom->kind != ExtentAtom::Kind::Min ||
      (atom->lhs != bounded && atom->rhs != bounded))
    return std::nullopt;
  return atom->lhs == bounded ? atom->rhs : atom->lhs;
}

static std::string describeMismatch(Extent lhs, Extent rhs, StringRef what) {
  for (auto [bounded, other] : {std::pair(lhs, rhs), std::pair(rhs, lhs)})
    if (std::optional<Extent> limit = getLimitOn(bounded, other))
      return llvm::formatv("{0} must be at most {1}", bounded, *limit);
  return llvm::formatv("{0} is {1}, but must be {2}", what, lhs, rhs);
}

Extent Node::equate(Extent lhs, Extent rhs, StringRef what) {
  const Facts &facts = importer.facts;
  lhs = facts.simplify(lhs);
  rhs = facts.simplify(rhs);
  if (lhs != rhs)
    importer.require(lhs, rhs, describeMismatch(lhs, rhs, what));
  return facts.simplify(rhs);
}

void Node::requireAtMost(Extent lhs, Extent rhs, StringRef what) {
  lhs = importer.facts.simplify(lhs);
  rhs = importer.facts.simplify(rhs);
  importer.require(
      min(lhs, rhs), lhs,
      llvm::formatv("{0} is {1}, but must be at most {2}", what, lhs, rhs)
          .str());
}

Array Node::conform(Array array, ShapeRef shape, StringRef what) {
  if (rankOf(array) != std::ssize(shape))
    reject("{0} has the shape {1}, but must have {2}", what,
           toString(shapeOf(array)), toString(shape));
  for (auto [axis, extent] : llvm::enumerate(shapeOf(array)))
    if (extent != shape[axis])
      equate(extent, shape[axis],
             llvm::formatv("axis {0} of {1}", axis, what).str());
  return b.reshape(array, shape);
}

Array Node::reshape(Array array, ShapeRef shape) {
  const Facts &facts = importer.facts;
  Extent from = facts.simplify(typeOf(array).getNumElements());
  Extent to = facts.simplify(product(shape));
  if (from != to)
    importer.require(
        from, to,
        llvm::formatv("a tensor of shape {0} cannot take the shape "
                      "{1}, which has another count of elements",
                      toString(shapeOf(array)), toString(shape))
            .str());
  return b.reshape(array, shape);
}

/// Whether `extent` may be 1 while `other` is not. It cannot if, like
/// `min(sequence, 512)` and `sequence`, both follow one symbol and reach 1
/// together.
static bool mayStretch(Extent extent, Extent other) {
  if (isProvablyUnequal(extent, 1))
    return false;
  llvm::SmallDenseSet<Extent> symbols;
  for (Extent side : {extent, other})
    side.walkSymbols([&](Extent symbol) { symbols.insert(symbol); });
  if (symbols.size() != 1 || other.isConstant())
    return true;
  constexpr int64_t maxLength = 1024;
  for (int64_t length = hasCount(extent) ? 0 : 1; length < maxLength;
       ++length) {
    auto lookup = [&](StringRef) { return length; };
    if (extent.evaluate(lookup) == 1 && other.evaluate(lookup) != 1)
      return true;
  }
  return isProvablyUnequal(extent, other);
}

std::optional<Extent> Node::joinAsInExample(Extent lhs, Extent rhs) {
  std::optional<int64_t> left = importer.getExampleValue(lhs);
  std::optional<int64_t> right = importer.getExampleValue(rhs);
  if (!left || !right)
    return std::nullopt;
  if (left == right || (left != 1 && right != 1))
    return equate(lhs, rhs, "an axis of one operand");
  fix(left == 1 ? lhs : rhs, "an axis that is broadcast");
  return left == 1 ? rhs : lhs;
}

Extent Node::join(Extent lhs, Extent rhs) {
  if (lhs == 1 || rhs == 1 || importer.facts.areEqual(lhs, rhs))
    return lhs == 1 ? rhs : lhs;
  bool stretchesLeft = mayStretch(lhs, rhs);
  bool stretchesRight = mayStretch(rhs, lhs);
  if (!stretchesLeft && !stretchesRight)
    return equate(lhs, rhs, "an axis of one operand");
  if (std::optional<Extent> settled = joinAsInExample(lhs, rhs))
    return *settled;

  Extent joined = stretchesLeft ? rhs : lhs;
  if (stretchesLeft && stretchesRight)
    joined = importer.facts.join(lhs, rhs);
  std::string problem = llvm::formatv(
      "axes of {0} and {1} must be equal, or one must be 1", lhs, rhs);
  for (Extent side : {lhs, rhs})
    importer.require((side - 1) * (side - joined), 0, problem);
  return joined;
}

Shape Node::join(ShapeRef lhs, ShapeRef rhs) {
  const Facts &facts = importer.facts;
  if (lhs.size() < rhs.size())
    std::swap(lhs, rhs);
  Shape joined(lhs);
  for (auto [extent, other] :
       llvm::zip(llvm::reverse(joined), llvm::reverse(rhs))) {
    if (extent.isConstant() && other.isConstant() && extent != other &&
        extent != 1 && other != 1)
      reject("the shapes {0} and {1} cannot be broadcast together",
             toString(lhs), toString(rhs));
    extent = join(facts.simplify(extent), facts.simplify(other));
  }
  return facts.simplify(joined);
}

Array Node::stretch(Array array, ShapeRef joined) {
  const Facts &facts = importer.facts;
  ShapeRef target = joined.take_back(rankOf(array));
  Shape shape(shapeOf(array));
  for (auto [extent, wanted] : llvm::zip(shape, target))
    extent = facts.areEqual(extent, wanted) ? wanted : facts.simplify(extent);
  array = b.reshape(array, shape);

  // An axis that is either 1 or as long as it should be is repeated by the
  // quotient of the two.
  for (int64_t axis : llvm::seq(rankOf(array))) {
    if (shape[axis] == 1 || shape[axis] == target[axis])
      continue;
    Shape repeated = shape;
    repeated.insert(repeated.begin() + axis,
                    floorDiv(target[axis], shape[axis]));
    shape[axis] = target[axis];
    array = b.reshape(b.unreduce(array, repeated, axis), shape);
  }
  return b.broadcastTo(array, joined);
}

Array Node::broadcastTo(Array array, ShapeRef shape) {
  Shape joined = join(shape, shapeOf(array));
  if (joined.size() != shape.size() ||
      llvm::any_of(llvm::zip(joined, shape), [](auto pair) {
        return isProvablyUnequal(std::get<0>(pair), std::get<1>(pair));
      }))
    reject("the shape {0} cannot be broadcast to {1}", toString(shapeOf(array)),
           toString(shape));
  return conform(stretch(array, joined), shape, "an operand");
}

SmallVector<Array> Node::broadcast(ArrayRef<Array> arrays) {
  Shape joined;
  for (Array array : arrays)
    joined = join(joined, shapeOf(array));
  return llvm::map_to_vector(
      arrays, [&](Array array) { return stretch(array, joined); });
}

std::pair<Array, Array> Node::broadcast(Array lhs, Array rhs) {
  if (elementTypeOf(lhs) != elementTypeOf(rhs))
    reject("its operands hold {0} and {1}, but must have one type",
           elementTypeOf(lhs), elementTypeOf(rhs));
  SmallVector<Array> both = broadcast({lhs, rhs});
  return {both[0], both[1]};
}
