// Tells parameters from buffers, which a file does not, by how they are used.

#include "Finish.h"

#include "headwater/Interpreter/Elements.h"
#include "headwater/Interpreter/Interpreter.h"

#include "llvm/ADT/SetOperations.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

namespace {
/// What a value is made of, apart from constants and extents.
struct Sources {
  /// The one vector of weights, if there is nothing more.
  Value weight;
  /// Float inputs, or weights other than one vector.
  bool others = false;
  /// Integers that count positions, and any integers that are not constant.
  bool positions = false, integers = false;
};
using SourceMap = DenseMap<Value, Sources>;
} // namespace

static bool mayBeFloat(Value value) {
  auto type = dyn_cast<ArrayType>(value.getType());
  return !type || type.isFloat();
}

static Sources getSources(BlockArgument argument) {
  if (!mayBeFloat(argument))
    return {.integers = true};
  if (getRole(argument) != Role::Input && onnx_import::isVector(argument))
    return {.weight = argument};
  return {.others = true};
}

/// Whether `op` is the constant 0, 1, 2, ..., as a Range of known length is.
static bool countsUp(Operation &op) {
  auto constant = dyn_cast<ConstantOp>(op);
  if (!constant || constant.getValue().isSplat() || constant.getValue().empty())
    return false;
  std::vector<double> elements = readDoubles(toTensor(constant.getValue()));
  return llvm::equal(elements, llvm::seq(constant.getValue().size()));
}

static Sources getSources(Operation &op, const SourceMap &known) {
  Sources all;
  for (Value operand : op.getOperands()) {
    Sources some = known.lookup(operand);
    all.others |=
        some.others || (all.weight && some.weight && all.weight != some.weight);
    all.weight = some.weight ? some.weight : all.weight;
    all.positions |= some.positions;
    all.integers |= some.integers;
  }
  if (isa<IotaOp, CumSumOp>(op) || countsUp(op))
    all.positions = all.integers = true;
  // A comparison of positions is a mask, and a lookup is an embedding.
  if (isa<EqualOp, LessOp, LessOrEqualOp, GatherOp>(op))
    all.positions = false;
  all.others |= isa<GatherOp>(op) && all.weight;
  return all;
}

/// Whether `op` encodes positions by a fixed vector: the frequencies of rotary
/// and sinusoidal embeddings, or the slopes of ALiBi.
static bool encodesPositions(Operation &op, const SourceMap &known) {
  if (!isa<SinOp, CosOp, MulOp, MatMulOp>(op))
    return false;
  Sources sources = known.lookup(op.getResult(0));
  return sources.weight && !sources.others &&
         (isa<SinOp, CosOp>(op) ? sources.integers : sources.positions);
}

/// Whether `op` makes integers of a vector of weights alone. Those may have
/// been read as extents, and then have no use left.
static bool yieldsSizes(Operation &op, const SourceMap &known) {
  if (!isa<CastOp>(op) || mayBeFloat(op.getResult(0)))
    return false;
  Sources sources = known.lookup(op.getResult(0));
  return sources.weight && !sources.others;
}

/// The one op that reads `value`, apart from reshapes and broadcasts on the
/// way.
static Operation *getOnlyReader(Value value) {
  while (value.hasOneUse()) {
    Operation *user = *value.user_begin();
    if (!isa<ReshapeOp, BroadcastOp>(user))
      return user;
    value = user->getResult(0);
  }
  return nullptr;
}

/// Whether `weight` is a [1, vocabulary] row that shifts the scores of tokens,
/// as in BART and its kin. The bias of a layer is a vector instead.
static bool shiftsLogits(BlockArgument weight,
                         const DenseSet<Extent> &vocabularies,
                         const DenseSet<Value> &projected) {
  ArrayRef<Extent> shape = shapeOf(weight);
  if (shape.size() != 2 || shape[0] != 1 || !vocabularies.contains(shape[1]) ||
      projected.contains(weight))
    return false;
  auto sum = dyn_cast_if_present<AddOp>(getOnlyReader(weight));
  return sum && rankOf(sum) > 2;
}

SmallVector<BlockArgument>
onnx_import::findBuffers(Model model, ViewElements view, bool isFolded) {
  SourceMap sources;
  for (BlockArgument argument : model.getArguments())
    sources[argument] = getSources(argument);
  for (Operation &op : model.getBody()) {
    Sources all = getSources(op, sources);
    for (Value result : op.getResults())
      sources[result] = all;
  }

  // A weight that no output reads may be a parameter of another head. What
  // is projected reaches a product or a convolution.
  DenseSet<Value> read, trained, projected;
  DenseSet<Extent> vocabularies;
  read.insert_range(model.getReturn()->getOperands());
  trained.insert_range(model.getReturn()->getOperands());
  for (Operation &op : llvm::reverse(model.getBody())) {
    for (Value result : op.getResults()) {
      if (read.contains(result) || yieldsSizes(op, sources))
        read.insert_range(op.getOperands());
      if (trained.contains(result) && mayBeFloat(result) &&
          !isa<FloorOp, CeilOp, RoundOp, SignOp>(op) &&
          !encodesPositions(op, sources))
        trained.insert_range(op.getOperands());
      if (projected.contains(result) || isa<MatMulOp, ConvOp>(op))
        projected.insert_range(op.getOperands());
    }
    if (auto lookup = dyn_cast<GatherOp>(op);
        lookup && isa<BlockArgument>(lookup.getInput()) &&
        rankOf(lookup.getInput()) == 2)
      vocabularies.insert(shapeOf(lookup.getInput())[0]);
  }

  // After the last layer, a mean and a deviation are those of a likelihood.
  DenseSet<Value> statistics = findStatistics(model, isFolded);
  llvm::set_intersect(statistics, projected);
  DenseSet<Value> lossWeights = findLossWeights(model, view);
  return llvm::filter_to_vector(
      model.getArguments(), [&](BlockArgument weight) {
        return getRole(weight) == Role::Parameter && read.contains(weight) &&
               (!trained.contains(weight) || isFixedTable(weight, view) ||
                statistics.contains(weight) || lossWeights.contains(weight) ||
                shiftsLogits(weight, vocabularies, projected));
      });
}
