// The arguments of an imported model: its inputs and its weights.

#include "Importer.h"

#include "Structure.h"

#include "headwater/Dialect/Graph/Names.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// A constant of more elements than this is a buffer, and stays in its file.
static constexpr int64_t kMaxInlineElements = 4096;

/// Whether a `dim_param` is a name, and not a way to write "unknown".
static bool isName(StringRef name) {
  return !llvm::is_contained<StringRef>({"", "?", "*", "-1", "None", "none"},
                                        name.trim());
}

static const Tensor *findExample(const ImportOptions &options, StringRef name) {
  if (!options.example)
    return nullptr;
  auto found = options.example->find(std::string_view(name));
  return found == options.example->end() ? nullptr : &found->second;
}

Type Importer::getInputType(const onnx::ValueInfoProto &input) {
  const onnx::TypeProto::Tensor &declared = input.type().tensor_type();
  const Tensor *example = findExample(options, input.name());
  Type elementType =
      onnx_import::getElementType(declared.elem_type(), b.getContext());
  if (!elementType || (!declared.has_shape() && !example))
    return b.getType<UnknownType>(
        b.getStringAttr(input.type().SerializeAsString()));

  onnx::TensorShapeProto dims = declared.shape();
  if (!declared.has_shape())
    for (size_t axis = 0; axis < example->getShape().size(); ++axis)
      dims.add_dim();
  if (dims.dim_size() > kMaxRank)
    reject("input '{0}' has {1} axes; the limit is {2}", input.name(),
           dims.dim_size(), kMaxRank);
  if (example && std::ssize(example->getShape()) != dims.dim_size())
    example = nullptr;

  Shape shape;
  Extent size = 1;
  for (auto [axis, dim] : llvm::enumerate(dims.dim())) {
    if (dim.has_dim_value() && dim.dim_value() >= 0) {
      shape.push_back(dim.dim_value());
      size *= std::max<int64_t>(dim.dim_value(), 1);
      continue;
    }
    // A symbol is at least 1.
    if (example && example->getShape()[axis] == 0) {
      shape.push_back(0);
      continue;
    }
    std::string name = dim.dim_param();
    if (!isName(name)) {
      name = input.name() + "_" + std::to_string(axis);
      while (namedExtents.contains(name))
        name += "_";
    }
    shape.push_back(namedExtents[name] = Extent::symbol(name));
    if (example)
      exampleSizes.try_emplace(name, example->getShape()[axis]);
  }
  if (size.getOffset() > Extent::kMaxSymbol)
    reject("input '{0}' has the shape {1}, whose size overflows", input.name(),
           toString(shape));
  return ArrayType::get(shape, elementType);
}

void Importer::addInputs(Scope &scope) {
  llvm::StringSet<> initializers;
  for (const onnx::TensorProto &tensor : model.graph().initializer())
    initializers.insert(tensor.name());
  for (const auto &tensor : model.graph().sparse_initializer())
    initializers.insert(tensor.values().name());

  // The user's names come first, so that made-up ones give way to them.
  for (const onnx::ValueInfoProto &input : model.graph().input())
    for (const auto &dim : input.type().tensor_type().shape().dim())
      if (isName(dim.dim_param()))
        facts.declare(namedExtents[dim.dim_param()] =
                          Extent::symbol(dim.dim_param()));

  // An input that is also an initializer is a weight, unless data replaces it.
  SmallVector<Model::Argument> inputs;
  for (const onnx::ValueInfoProto &input : model.graph().input())
    if (!initializers.contains(input.name()) ||
        (options.specialize && findExample(options, input.name())))
      inputs.push_back({input.name(), getInputType(input)});

  namedExtents.clear();
  for (auto [input, value] :
       llvm::zip(inputs, Model::get(*module).addArguments(inputs))) {
    scope.values[input.name] = value;
    auto type = dyn_cast<ArrayType>(input.type);
    const Tensor *example = findExample(options, input.name);
    if (!type || !options.specialize)
      example = nullptr;
    evaluator.addArgument(value, example ? Needs::Inputs : Needs::Running,
                          example);
    for (Extent extent : type ? type.getShape() : ArrayRef<Extent>()) {
      if (extent.isSymbol()) {
        facts.declare(extent);
        namedExtents[extent.getAtom()->name] = extent;
      }
    }
  }
}

bool Importer::isParameter(StringRef name) const {
  return matchesAny(options.parameters, name) ||
         file.getRoles().lookup(name) == Role::Parameter;
}

bool Importer::isRequested(StringRef name) const {
  return matchesAny(options.weights, name) || isParameter(name);
}

Value Importer::importConstant(const onnx::TensorProto &tensor) {
  if (getType(tensor, b.getContext()))
    return b.constant(
        toElements(file.read(tensor, b.getContext()), b.getContext()));

  onnx::NodeProto node;
  node.set_op_type("Constant");
  node.add_output(tensor.name());
  onnx::AttributeProto *value = node.add_attribute();
  value->set_name("value");
  value->set_type(onnx::AttributeProto::TENSOR);
  *value->mutable_t() = tensor;
  return importOpaque(
      node, {.opsets = opsets},
      "it holds elements of type " +
          onnx::TensorProto::DataType_Name(tensor.data_type()))[0];
}

static constexpr StringLiteral kRoleKey = "headwater.role";

void Importer::addWeights(Scope &scope) {
  MLIRContext *context = b.getContext();
  SmallVector<Model::Argument> weights;
  llvm::StringSet<> squashed = findSquashed(model.graph());
  const llvm::StringMap<bool> &recorded = provenance.isParameter;
  bool hasParameters =
      llvm::any_of(model.graph().input(), [](const auto &input) {
        return !getMetadata(input, kRoleKey).empty();
      });
  auto add = [&](const std::string &name, const onnx::TensorProto &tensor,
                 bool mayBeParameter) {
    ArrayType type = getType(tensor, context);
    if (!type)
      return false;
    bool isParameter =
        type.isFloat() && type.getNumElements() != 0 &&
        ((mayBeParameter && (type.getRank() > 0 || squashed.contains(name) ||
                             recorded.lookup(name))) ||
         isRequested(name));
    if (!isParameter && !file.getRoles().contains(name) &&
        type.getNumElements().getOffset() <= kMaxInlineElements)
      return false;
    hasParameters |= isParameter && !lifted.contains(name);
    storedWeights[name] = &tensor;
    weights.push_back({name, type, isParameter ? Role::Parameter : Role::Buffer,
                       file.getData(tensor, context)});
    return true;
  };

  for (const onnx::TensorProto &tensor : model.graph().initializer()) {
    if (scope.values.contains(tensor.name()) ||
        add(tensor.name(), tensor, /*mayBeParameter=*/file.getRoles().empty()))
      continue;
    b.setLoc(NameLoc::get(b.getStringAttr(tensor.name())));
    scope.values[tensor.name()] = importConstant(tensor);
    inlinedInitializers.push_back(tensor.name());
  }
  for (const auto &sparse : model.graph().sparse_initializer()) {
    DenseElementsAttr data = toElements(file.read(sparse, context), context);
    auto type =
        ArrayType::get(Shape(data.getType().getShape()), data.getElementType());
    weights.push_back({sparse.values().name(), type,
                       type.isFloat() ? Role::Parameter : Role::Buffer, data});
  }

  // Beside initializers, Constant nodes hold what the exporter computed. In a
  // file without any, they are all that there is to train.
  bool holdParameters = !hasParameters;
  llvm::StringSet<> written;
  for (const onnx::NodeProto &node : model.graph().node())
    if (const onnx::TensorProto *tensor = getConstantTensor(node))
      if (add(node.output(0), *tensor, holdParameters) && holdParameters &&
          holdsRoundNumber(file, *tensor, context))
        written.insert(node.output(0));
  for (const std::string &pattern : options.parameters)
    if (llvm::none_of(weights, [&](const Model::Argument &weight) {
          return weight.role == Role::Parameter &&
                 matches(pattern, weight.name);
        }))
      reject("no initializer of floats matches '{0}'", pattern);

  for (auto [weight, value] :
       llvm::zip(weights, Model::get(*module).addArguments(weights))) {
    scope.values[weight.name] = value;
    evaluator.addArgument(value, Needs::Weights);
    if (recorded.contains(weight.name) && !recorded.lookup(weight.name))
      buffers.insert(value);
    if (!written.contains(weight.name) || isRequested(weight.name))
      continue;
    buffers.insert(value);
    if (options.weights.empty())
      notes["A Constant node holds one round number, and is not trained; "
            "--parameter NAME trains it"]
          .push_back(weight.name);
  }
}

bool Importer::isFolded() const {
  return model.producer_name() != "pytorch" &&
         model.producer_name() != "headwater";
}

/// Whether TorchScript's exporter gave this name to a Constant node's result,
/// of which a simplifier has since made an initializer.
static bool namesConstantNode(StringRef name) {
  if (!name.starts_with("/") || !name.consume_back("_output_0"))
    return false;
  auto [opType, number] = name.rsplit('/').second.split('_');
  return opType == "Constant" && llvm::all_of(number, llvm::isDigit);
}

void Importer::settleRoles() {
  Model result = Model::get(*module);
  auto demote = [&](BlockArgument weight) {
    bool isFree = getRole(weight) == Role::Parameter &&
                  !isParameter(graph::getName(weight));
    if (isFree)
      setRole(weight, Role::Buffer);
    return isFree;
  };
  auto note = [&](BlockArgument weight) {
    if (options.weights.empty())
      notes["An initializer is taken for a buffer, and is not trained; "
            "--parameter NAME trains it"]
          .push_back(graph::getName(weight));
  };
  for (BlockArgument argument : result.getArguments())
    if (buffers.contains(argument) && demote(argument) &&
        provenance.isParameter.lookup(graph::getName(argument)))
      note(argument);

  auto view = [&](BlockArgument weight) -> std::optional<Tensor> {
    if (const auto *tensor = storedWeights.lookup(graph::getName(weight)))
      return file.view(*tensor, b.getContext());
    return std::nullopt;
  };
  SmallVector<BlockArgument> found;
  withoutGuards([&] { found = findBuffers(result, view, isFolded()); });
  for (BlockArgument weight : result.getArguments()) {
    if (getRole(weight) != Role::Parameter ||
        provenance.isParameter.lookup(graph::getName(weight)))
      continue;
    std::optional<Tensor> elements = view(weight);
    std::optional<double> fill = elements ? getFill(*elements) : std::nullopt;
    if (fill && (fillers.contains(weight) ||
                 (isFolded() && isNumberWithAxes(weight, *fill))))
      found.push_back(weight);
  }
  auto wasConstant = [](BlockArgument weight) {
    return namesConstantNode(graph::getName(weight));
  };
  if (llvm::any_of(result.getArguments(), [&](BlockArgument weight) {
        return getRole(weight) == Role::Parameter && !wasConstant(weight) &&
               !llvm::is_contained(found, weight);
      }))
    llvm::copy_if(result.getArguments(), std::back_inserter(found),
                  wasConstant);
  for (BlockArgument weight : found)
    if (!llvm::is_contained(options.resumed, graph::getName(weight)) &&
        demote(weight)) {
      note(weight);
      guessedBuffers.push_back(graph::getName(weight));
    }
}

void Importer::applyDeclaredRoles(Model imported) {
  llvm::StringMap<BlockArgument> arguments = indexArguments(imported);
  for (const onnx::ValueInfoProto &input : model.graph().input()) {
    StringRef role = getMetadata(input, kRoleKey);
    BlockArgument weight = arguments.lookup(input.name());
    if (role.empty() || !weight)
      continue;
    auto type = dyn_cast<ArrayType>(weight.getType());
    if ((role != "parameter" && role != "buffer") || !type || !type.isStatic())
      reject("input '{0}' has the role '{1}'; a role is 'parameter' or "
             "'buffer', and needs a fixed shape",
             input.name(), role);
    setRole(weight, role == "buffer" ? Role::Buffer : Role::Parameter);
  }

  SmallVector<Model::Result> results = imported.getResults();
  for (auto [output, result] : llvm::zip(model.graph().output(), results)) {
    result.updates = getMetadata(output, "headwater.updates");
    BlockArgument weight = arguments.lookup(result.updates);
    if (!result.updates.empty() &&
        (!weight || getRole(weight) != Role::Buffer ||
         weight.getType() != result.value.getType()))
      reject("output '{0}' updates '{1}', which is no buffer of its type",
             output.name(), result.updates);
  }
  imported.setResults(results);
}
