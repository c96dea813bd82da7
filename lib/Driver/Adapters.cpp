#include "headwater/Driver/Adapters.h"

#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Interpreter/Interpreter.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

static absl::StatusOr<Tensor>
fold(MLIRContext *context, const std::string &name, ArrayRef<Tensor> parts) {
  const auto &base = parts[0].getShape(), &left = parts[1].getShape(),
             &right = parts[2].getShape();
  if (base.size() != 2 || left.size() != 2 ||
      right != std::vector{left[1], base[1]} || left[0] != base[0] ||
      !parts[3].getShape().empty())
    return absl::InvalidArgumentError(fmt::format(
        "the adapter of '{}', {} times {}, does not fit its {}", name,
        parts[1].describe(), parts[2].describe(), parts[0].describe()));

  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(context));
  Model model = Model::create(*module);
  GraphBuilder b(model.getReturn());
  Interpreter interpreter;
  SmallVector<Array> values;
  for (const Tensor &part : parts) {
    auto type = ArrayType::get(Shape(ArrayRef(part.getShape())),
                               getElementType(part.getDType(), context));
    Value argument = model.addArguments({{"", type}})[0];
    ABSL_RETURN_IF_ERROR(interpreter.bind(argument, part));
    values.push_back(b.cast(argument, b.getF64Type()));
  }
  Array change = b.matmul(values[1], {0, 2}, values[2], {2, 1}, {0, 1});
  return interpreter.evaluate(b.cast(values[0] + change * values[3],
                                     elementTypeOf(model.getArguments()[0])));
}

absl::Status headwater::foldAdapters(NamedTensors &weights, Model model) {
  llvm::StringMap<BlockArgument> stored = indexArguments(model);
  auto take = [&](const std::string &name) -> absl::StatusOr<Tensor> {
    if (auto given = weights.extract(name))
      return given.mapped();
    if (BlockArgument argument = stored.lookup(name);
        argument && getData(argument))
      return loadWeight(argument);
    return absl::NotFoundError(fmt::format(
        "an adapter needs the weight '{}', which is missing", name));
  };

  SmallVector<std::string> adapted;
  for (StringRef name : llvm::make_first_range(weights))
    if (name.consume_back(kLeftSuffix))
      adapted.push_back(name.str());
  for (const std::string &name : adapted) {
    SmallVector<Tensor> parts;
    for (StringRef suffix :
         {std::string_view(), kLeftSuffix, kRightSuffix, kScaleSuffix}) {
      ABSL_ASSIGN_OR_RETURN(parts.emplace_back(), take(name + suffix.str()));
    }
    ABSL_ASSIGN_OR_RETURN(weights[name],
                          fold(model.getFunction().getContext(), name, parts));
  }
  return absl::OkStatus();
}
