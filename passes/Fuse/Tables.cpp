// Rewrites gathers and scatters whose indices are a table for all samples. It
// may be known, as one that resizes an image of a fixed size is.

#include "Fuse.h"
#include "Recognize/Matching.h"

#include "headwater/Interpreter/Elements.h"
#include "headwater/Interpreter/Interpreter.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

/// Whether a few ops on small arrays make `value` of constants alone.
static bool isKnown(Value value) {
  constexpr size_t mostOps = 64;
  constexpr int64_t mostElements = 1 << 16;
  SetVector<Value> parts;
  parts.insert(value);
  for (size_t next = 0; next < parts.size(); ++next) {
    Operation *op = parts[next].getDefiningOp();
    if (!op || next == mostOps || isa<RandomMaskOp, RandomUniformOp>(op) ||
        !(isFusible(op) || isa<ConstantOp>(op)))
      return false;
    bool isFixed = true;
    walkExtents(op, [&](Extent extent) { isFixed &= extent.isConstant(); });
    if (!isFixed || countOf(parts[next]).getOffset() > mostElements)
      return false;
    parts.insert_range(op->getOperands());
  }
  return true;
}

namespace {
/// The indices of an op that chooses along one axis, as ONNX's Gather does.
struct Table {
  int64_t axis, size;
  std::vector<int64_t> indices;
};
} // namespace

/// Fails unless all indices are known, and none is negative or too large.
template <typename Op>
static std::optional<Table> findTable(Op op) {
  if (op.getIndices().size() != 1)
    return std::nullopt;
  Value index = op.getIndices().front();
  int64_t axis = llvm::find(op.getInputAxes(), -1) - op.getInputAxes().begin();
  std::optional<int64_t> size = shapeOf(op.getInput())[axis].getConstant();
  auto own = llvm::to_vector(llvm::seq(axis, axis + rankOf(index)));
  if (!size || op.getIndexAxes() != ArrayRef(own) ||
      llvm::any_of(
          op.getInputAxes(),
          [&](int64_t kept) { return llvm::is_contained(own, kept); }) ||
      !isKnown(index))
    return std::nullopt;
  absl::StatusOr<Tensor> tensor = Interpreter().evaluate(index);
  if (!tensor.ok())
    return std::nullopt;
  Table table{axis, *size, readIntegers(*tensor)};
  if (llvm::any_of(table.indices,
                   [&](int64_t at) { return at < 0 || at >= *size; }))
    return std::nullopt;
  return table;
}

static void dropCheck(GatherOp op) {
  if (op.getBounds() == Bounds::Check && findTable(op))
    op.setBounds(Bounds::Skip);
}

/// scatter_add(x, updates) -> x + sum(gather(updates, sources)), if each
/// element has about equally many sources. That takes no atomics and no pass of
/// zeros.
static void gatherInstead(ScatterOp op) {
  constexpr size_t mostSources = 64, mostPadding = 2;
  std::optional<Table> table =
      op.getCombiner() == Combiner::Add ? findTable(op) : std::nullopt;
  if (!table || table->indices.empty() ||
      table->size > int64_t(mostPadding * table->indices.size()))
    return;
  SmallVector<SmallVector<int64_t>> sources(table->size);
  size_t longest = 0;
  for (auto [source, target] : llvm::enumerate(table->indices)) {
    sources[target].push_back(source);
    longest = std::max(longest, sources[target].size());
  }
  if (longest > mostSources ||
      longest * sources.size() > mostPadding * table->indices.size())
    return;
  SmallVector<int64_t> padded;
  for (SmallVector<int64_t> &list : sources) {
    list.resize(longest, -1);
    padded.append(list);
  }

  GraphBuilder b(op);
  Shape shape(shapeOf(op));
  shape[table->axis] = std::ssize(table->indices);
  Value inverse = b.constant(DenseElementsAttr::get(
      RankedTensorType::get({table->size, int64_t(longest)}, b.getI64Type()),
      ArrayRef(padded)));
  Array total = b.sum(b.take(b.reshape(widen(b, op.getUpdates()), shape),
                             inverse, table->axis, Bounds::Skip),
                      table->axis + 1);
  if (getSplat(op.getInput()) != 0)
    total = total + b(widen(b, op.getInput()));
  replace(op, b.cast(total, elementTypeOf(op)));
}

/// The narrow copy of each table, by the size of the axis that it indexes.
using NarrowTables = DenseMap<std::pair<Value, int64_t>, Value>;

/// Where each element has an index of its own in a large table, as for relative
/// positions, loading 64 bits of that takes longer than moving the element.
template <typename Op>
static void narrowIndices(Op op, Value moved, NarrowTables &tables) {
  constexpr double largeTable = 8192, manyUses = 16;
  if (op.getIndices().size() != 1)
    return;
  Value index = op.getIndices().front();
  int64_t axis = llvm::find(op.getInputAxes(), -1) - op.getInputAxes().begin();
  std::optional<int64_t> size = shapeOf(op.getInput())[axis].getConstant();
  double count = countOf(index).estimate();
  if (!size || *size >= INT16_MAX || count < largeTable ||
      !llvm::is_contained(op.getIndexAxes(), rankOf(moved) - 1) ||
      countOf(moved).estimate() < manyUses * count)
    return;
  Value &narrow = tables[{index, *size}];
  if (!narrow) {
    // What is out of range stays so.
    GraphBuilder b(op);
    auto bound = static_cast<double>(*size);
    narrow = b.cast(max(min(b(index), bound), -bound - 1), b.getI16Type());
  }
  op.getIndicesMutable().assign(narrow);
}

void fuse::prepareTables(Block &body) {
  forEach<GatherOp>(body, dropCheck);
  forEach<ScatterOp>(body, gatherInstead);
  NarrowTables tables;
  for (Operation &op : body) {
    if (auto gather = dyn_cast<GatherOp>(op))
      narrowIndices(gather, gather.getResult(), tables);
    else if (auto scatter = dyn_cast<ScatterOp>(op))
      narrowIndices(scatter, scatter.getUpdates(), tables);
  }
}
