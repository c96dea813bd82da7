// A node's inputs and attributes.

#include "Importer.h"
#include "Rules.h"

#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Interpreter/Example.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;
using onnx::AttributeProto;

Node::Node(Importer &importer, const onnx::NodeProto &proto, const Scope &scope,
           int64_t opset)
    : b(importer.b), opset(opset), importer(importer), proto(proto),
      scope(scope) {
  for (const std::string &name : proto.input())
    operands.push_back({name, scope.lookup(name)});
}

StringRef Node::getOpType() const { return proto.op_type(); }

int64_t onnx_import::normalizeAxis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank)
    reject("axis {0} is out of range for a tensor of rank {1}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Axes onnx_import::normalizeAxes(ArrayRef<int64_t> axes, int64_t rank) {
  Axes normal;
  for (int64_t axis : axes) {
    if (llvm::is_contained(normal, normalizeAxis(axis, rank)))
      reject("axis {0} is given twice", axis);
    normal.push_back(normalizeAxis(axis, rank));
  }
  return normal;
}

//===----------------------------------------------------------------------===//
// Inputs and outputs
//===----------------------------------------------------------------------===//

int64_t Node::getNumInputs() const { return std::ssize(operands); }

int64_t Node::getNumOutputs() const { return proto.output_size(); }

bool Node::has(int64_t index) const {
  return index >= 0 && index < getNumInputs() && operands[index].value;
}

bool Node::wants(int64_t output) const {
  return output < getNumOutputs() &&
         !proto.output(static_cast<int>(output)).empty();
}

Value Node::value(int64_t index) {
  if (!has(index))
    reject("input {0} is missing", index);
  return operands[index].value;
}

Array Node::input(int64_t index) {
  if (!isa<ArrayType>(value(index).getType()))
    unsupported("'{0}' {1}", operands[index].name, explainType(value(index)));
  return importer.refine(value(index));
}

Array Node::input(int64_t index, int64_t rank) {
  Array array = input(index);
  if (rankOf(array) != rank)
    reject("'{0}' must have {1} axes, but has the shape {2}",
           operands[index].name, rank, toString(shapeOf(array)));
  return array;
}

Array Node::inputOfRankAtLeast(int64_t index, int64_t rank) {
  Array array = input(index);
  if (rankOf(array) < rank)
    reject("'{0}' must have at least {1} axes, but has the shape {2}",
           operands[index].name, rank, toString(shapeOf(array)));
  return array;
}

Array Node::floats(int64_t index) {
  Array array = input(index);
  if (!typeOf(array).isFloat())
    reject("'{0}' must hold floats, not {1}", operands[index].name,
           elementTypeOf(array));
  return array;
}

SmallVector<Array> Node::inputs(int64_t first) {
  SmallVector<Array> arrays = {input(first)};
  for (int64_t index = first + 1; index < getNumInputs(); ++index)
    arrays.push_back(input(index));
  return arrays;
}

Array Node::indices(int64_t index) {
  Array array = input(index);
  if (typeOf(array).isFloat())
    reject("'{0}' must hold integers, not {1}", operands[index].name,
           elementTypeOf(array));
  return b.cast(array, b.getI64Type());
}

Array Node::scalar(int64_t index) {
  Array array = input(index);
  equate(typeOf(array).getNumElements(), 1,
         ("the count of elements in '" + operands[index].name + "'").str());
  return b.reshape(array, {});
}

Array Node::setting(int64_t index) {
  Array array = input(index);
  auto weight = dyn_cast<BlockArgument>(importer.unguard(array));
  if (!weight || getRole(weight) == Role::Input ||
      importer.isRequested(graph::getName(weight)) ||
      typeOf(weight).getNumElements().getOffset() > Evaluator::kMaxElements)
    return array;
  markBuffer(index);
  DenseElementsAttr elements =
      importer.catchUp().getConstant(weight, Needs::Weights);
  return elements ? b.constant(elements) : array;
}

void Node::markBuffer(int64_t index) {
  if (has(index))
    importer.buffers.insert(importer.unguard(value(index)));
}

void Node::markFiller(int64_t index) {
  if (has(index))
    importer.fillers.insert(importer.unguard(value(index)));
}

void Node::markStates(int64_t first, ArrayRef<Value> before,
                      ArrayRef<Value> after) {
  for (auto [old, next] : llvm::zip(before, after)) {
    if (importer.unguard(old) != importer.unguard(next))
      markFiller(first);
    ++first;
  }
}

Array Node::list(int64_t index, StringRef attribute) {
  if (!has(index) && has(attribute))
    return b.extents(Shape(ArrayRef(getInts(attribute))));
  Array array = indices(index);
  if (rankOf(array) > 1)
    reject("'{0}' must be a list, but has the shape {1}", operands[index].name,
           toString(shapeOf(array)));
  return b.reshape(array, typeOf(array).getNumElements());
}

SmallVector<Array> Node::items(int64_t index, StringRef attribute) {
  Array vector = list(index, attribute);
  SmallVector<Array> scalars;
  if (std::optional<Shape> known = evaluate(vector)) {
    for (Extent extent : *known)
      scalars.push_back(b.extent(extent));
    return scalars;
  }
  int64_t length = fix(shapeOf(vector)[0], "the length of a list");
  if (length > Evaluator::kMaxElements)
    unsupported("a list of {0} values is not known before it runs", length);
  for (int64_t i : llvm::seq(length))
    scalars.push_back(b.reshape(b.sliceAxis(vector, 0, i, 1), {}));
  return scalars;
}

Results Node::values(int64_t first) const {
  Results values;
  for (int64_t index = first; index < getNumInputs(); ++index)
    values.push_back(operands[index].value);
  return values;
}

Shape Node::getDeclaredShape(int64_t output) {
  const onnx::TypeProto *type =
      wants(output) && scope.depth == 0
          ? importer.declaredTypes.lookup(
                proto.output(static_cast<int>(output)))
          : nullptr;
  if (!type || !type->tensor_type().has_shape())
    unsupported("the file does not give the shape of its output");
  return llvm::map_to_vector<4>(
      type->tensor_type().shape().dim(), [&](const auto &dim) -> Extent {
        return dim.has_dim_value() ? dim.dim_value() : -1;
      });
}

//===----------------------------------------------------------------------===//
// Attributes
//===----------------------------------------------------------------------===//

bool Node::has(StringRef name) const {
  return llvm::any_of(proto.attribute(), [&](const AttributeProto &attribute) {
    return attribute.name() == name;
  });
}

const AttributeProto *Node::find(StringRef name, int type,
                                 bool required) const {
  for (const AttributeProto &attribute : proto.attribute()) {
    if (attribute.name() != name)
      continue;
    if (attribute.has_type() && attribute.type() != type)
      reject("attribute '{0}' must be of type {1}, not {2}", name,
             AttributeProto::AttributeType_Name(type),
             AttributeProto::AttributeType_Name(attribute.type()));
    read.insert(&attribute);
    return &attribute;
  }
  if (required)
    reject("attribute '{0}' is missing", name);
  return nullptr;
}

int64_t Node::getInt(StringRef name, std::optional<int64_t> fallback) const {
  const AttributeProto *attribute = find(name, AttributeProto::INT, !fallback);
  return attribute ? attribute->i() : *fallback;
}

bool Node::getFlag(StringRef name, bool fallback) const {
  return getInt(name, fallback) != 0;
}

double Node::getFloat(StringRef name, std::optional<double> fallback) const {
  const auto *attribute = find(name, AttributeProto::FLOAT, !fallback);
  return attribute ? attribute->f() : static_cast<float>(*fallback);
}

StringRef Node::getString(StringRef name) const {
  return find(name, AttributeProto::STRING, /*required=*/true)->s();
}

StringRef Node::getChoice(StringRef name, ArrayRef<StringRef> choices) const {
  StringRef choice = has(name) ? getString(name) : "";
  if (choice.empty())
    return choices.front();
  if (!llvm::is_contained(choices, choice))
    reject("attribute '{0}' is '{1}', but must be one of {2}", name, choice,
           llvm::join(choices, ", "));
  return choice;
}

Axes Node::getInts(StringRef name) const {
  const auto *attribute = find(name, AttributeProto::INTS, /*required=*/false);
  return attribute ? llvm::to_vector<4>(attribute->ints()) : Axes();
}

SmallVector<double> Node::getFloats(StringRef name) const {
  if (const auto *list = find(name, AttributeProto::FLOATS, /*required=*/false))
    return llvm::to_vector_of<double>(list->floats());
  return {};
}

SmallVector<StringRef> Node::getStrings(StringRef name) const {
  if (const auto *list =
          find(name, AttributeProto::STRINGS, /*required=*/false))
    return llvm::to_vector_of<StringRef>(list->strings());
  return {};
}

DenseElementsAttr Node::getTensor(StringRef name) const {
  MLIRContext *context = b.getContext();
  if (name == "sparse_value")
    return toElements(
        importer.file.read(
            find(name, AttributeProto::SPARSE_TENSOR, /*required=*/true)
                ->sparse_tensor(),
            context),
        context);
  return toElements(
      importer.file.read(
          find(name, AttributeProto::TENSOR, /*required=*/true)->t(), context),
      context);
}

Type Node::getType(StringRef name, Type fallback) const {
  int64_t dataType = fallback ? getInt(name, 0) : getInt(name);
  if (dataType == 0 && fallback)
    return fallback;
  if (Type type = onnx_import::getElementType(dataType, b.getContext()))
    return type;
  if (dataType <= 0 || dataType > onnx::TensorProto::DataType_MAX)
    reject("attribute '{0}' is {1}, which is no element type", name, dataType);
  unsupported("it computes in type {0}",
              onnx::TensorProto::DataType_Name(static_cast<int>(dataType)));
}

int64_t Node::getAxis(int64_t rank, std::optional<int64_t> fallback) const {
  return normalizeAxis(getInt("axis", fallback), rank);
}

//===----------------------------------------------------------------------===//
// Values at import
//===----------------------------------------------------------------------===//

/// What may be read in order to settle a value at import.
static Needs getAvailable(const ImportOptions &options) {
  return options.specialize ? Needs::Inputs : Needs::Weights;
}

std::optional<Shape> Node::evaluate(Array integers) {
  Array wide = b.cast(integers, b.getI64Type());
  Evaluator &evaluator = importer.catchUp();
  if (std::optional<Shape> extents = evaluator.getExtents(wide))
    return extents;
  DenseElementsAttr elements =
      evaluator.getConstant(wide, getAvailable(importer.options));
  if (!elements)
    return std::nullopt;
  return llvm::to_vector_of<Extent, 4>(elements.getValues<int64_t>());
}

Extent Node::toExtent(Array scalar) {
  if (std::optional<Shape> known = evaluate(scalar)) {
    if (isProvablyLess(known->front(), 0))
      reject("a size is {0}, which is negative", known->front());
    return known->front();
  }
  return readExtent(scalar);
}

Extent Node::readExtent(Array scalar) {
  Extent count = importer.newCount(proto.op_type());
  b.create<ReadExtentOp>(scalar, count);
  return count;
}

Shape Node::getExtents(int64_t index, StringRef attribute) {
  return llvm::map_to_vector<4>(items(index, attribute),
                                [&](Array item) { return toExtent(item); });
}

Axes Node::getConstants(int64_t index, StringRef attribute) {
  if (!has(index))
    return getInts(attribute);
  std::optional<Shape> extents = evaluate(list(index));
  if (!extents)
    unsupported("'{0}' must be known before it runs", operands[index].name);
  return llvm::map_to_vector<4>(*extents, [&](Extent extent) {
    return fix(extent, ("'" + operands[index].name + "'").str());
  });
}

std::optional<SmallVector<double>> Node::getNumbers(Array array) {
  Array doubles = b.cast(array, b.getF64Type());
  DenseElementsAttr elements =
      importer.catchUp().getConstant(doubles, getAvailable(importer.options));
  if (!elements)
    return std::nullopt;
  return llvm::to_vector(elements.getValues<double>());
}

int64_t Node::getConstant(int64_t index) {
  Axes values = getConstants(index);
  if (values.size() != 1)
    reject("input {0} must hold one integer, not {1}", index, values.size());
  return values.front();
}

std::optional<int64_t> Node::getExampleValue(Extent extent) const {
  return importer.getExampleValue(extent);
}

std::optional<int64_t> Node::measure(Extent extent) {
  Value scalar = b.extent(extent);
  importer.catchUp();
  const NamedTensors *example = importer.options.example;
  if (!example)
    return std::nullopt;
  Interpreter interpreter(Dropout::On);
  bindBatch(interpreter, Model::get(*importer.module), *example);
  absl::StatusOr<Tensor> value = interpreter.evaluate(scalar);
  if (!value.ok())
    return std::nullopt;
  return value->getElements<int64_t>().front();
}

int64_t Node::fix(Extent extent, StringRef what) {
  extent = importer.facts.simplify(extent);
  std::optional<int64_t> value = importer.getExampleValue(extent);
  if (!value)
    unsupported("{0} is {1}, but must be known before it runs", what, extent);
  if (!extent.isConstant())
    importer.require(
        extent, *value,
        llvm::formatv("{0}, {1}, must be {2} as in the first batch", what,
                      extent, *value)
            .str());
  return *value;
}

//===----------------------------------------------------------------------===//
// The rest of the model
//===----------------------------------------------------------------------===//

Results Node::importAs(StringRef opType, ArrayRef<Value> inputs) {
  Node standard(importer, proto, scope, /*opset=*/INT64_MAX);
  standard.operands.clear();
  for (Value input : inputs) {
    const Operand *own = llvm::find_if(
        operands, [&](const Operand &given) { return given.value == input; });
    standard.operands.push_back(
        {own == operands.end() ? "an operand" : own->name, input});
  }
  Results results = RuleTable::get().find("", opType)->apply(standard);
  read.insert_range(standard.read);
  return results;
}

Results Node::leaveOpaque(StringRef reason, TypeRange types) {
  if (scope.isPartOfNode)
    unsupported("{0}", reason);
  return importer.importOpaque(proto, scope, reason, types);
}

void Node::markUpdate(int64_t index, Array updated) {
  auto weight = dyn_cast<BlockArgument>(value(index));
  if (!importer.options.updateStatistics || !weight ||
      getRole(weight) == Role::Input || scope.isPartOfNode)
    return;
  auto [entry, isFirst] = importer.updates.try_emplace(weight, updated);
  if (isFirst)
    return;
  entry->second = {};
  note("shares its statistics with another node, so training leaves them as "
       "they are");
}

void Node::note(StringRef predicate) {
  importer.notes[importer.nodeType + " " + predicate.str()].push_back(
      importer.nodeName);
}

bool Node::isDropoutForced() const { return importer.options.forceDropout; }

bool Node::isEvaluating() const { return importer.options.evaluate; }

int64_t Node::newStream() { return importer.numStreams++; }

//===----------------------------------------------------------------------===//
// Sequences
//===----------------------------------------------------------------------===//

static void setInt(onnx::NodeProto &node, const char *name, int64_t value) {
  AttributeProto *attribute = node.add_attribute();
  attribute->set_name(name);
  attribute->set_type(AttributeProto::INT);
  attribute->set_i(value);
}

// A sequence is the opaque node that would construct it. Rules look through
// that node, so it stays only if something opaque reads it.
static Value buildSequence(GraphBuilder &b, onnx::NodeProto node,
                           ArrayRef<Value> inputs, Type elementType) {
  for (size_t index = 0; index < inputs.size(); ++index)
    node.add_input("element" + std::to_string(index));
  node.add_output("sequence");
  onnx::TypeProto type;
  type.mutable_sequence_type()
      ->mutable_elem_type()
      ->mutable_tensor_type()
      ->set_elem_type(getDataType(elementType));
  return b.make<OpaqueOp>(
      b.getType<UnknownType>(b.getStringAttr(type.SerializeAsString())), inputs,
      node.op_type(), node.SerializeAsString(), ArrayAttr());
}

Value Node::makeSequence(ArrayRef<Value> elements, Type elementType) {
  onnx::NodeProto node;
  node.set_op_type(elements.empty() ? "SequenceEmpty" : "SequenceConstruct");
  if (elements.empty())
    setInt(node, "dtype", getDataType(elementType));
  return buildSequence(b, node, elements, elementType);
}

Value Node::makeRows(Array array) {
  onnx::NodeProto node;
  node.set_op_type("SplitToSequence");
  setInt(node, "keepdims", 0);
  return buildSequence(b, node, Value(array), elementTypeOf(array));
}

/// The op that `buildSequence` made, or null.
static OpaqueOp findSequence(Value value) {
  auto op = value.getDefiningOp<OpaqueOp>();
  return op && !op->hasAttr("reason") ? op : nullptr;
}

Array Node::getRows(int64_t index) {
  OpaqueOp op = findSequence(value(index));
  return op && op.getOpType() == "SplitToSequence" ? b(op.getOperand(0))
                                                   : Array();
}

SmallVector<Value> Node::getElements(Value sequence) {
  constexpr int64_t maxElements = 1 << 16;
  OpaqueOp op = findSequence(sequence);
  if (!op)
    unsupported("the length of a sequence is not known before it runs");
  if (op.getOpType() != "SplitToSequence")
    return op.getInputs();
  Value rows = op.getOperand(0);
  int64_t count = fix(shapeOf(rows)[0], "the length of a sequence");
  if (count > maxElements)
    unsupported("a sequence has more than {0} elements", maxElements);
  SmallVector<Value> elements;
  for (int64_t i : llvm::seq(count))
    elements.push_back(
        b.reshape(b.sliceAxis(rows, 0, i, 1), shapeOf(rows).drop_front()));
  return elements;
}
