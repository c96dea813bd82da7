// The importer's entry point.

#include "Importer.h"
#include "InnerWeights.h"
#include "Sharing.h"
#include "Structure.h"

#include "mlir/IR/Diagnostics.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::onnx_import;

LogicalResult onnx_import::reportErrors(StringRef path, MLIRContext &context,
                                        function_ref<void()> work) {
  std::string message;
  try {
    work();
    return success();
  } catch (const std::bad_alloc &) {
    message = "there is not enough memory to read the model";
  } catch (const std::exception &error) {
    message = error.what();
  }
  return emitError(UnknownLoc::get(&context)) << path << ": " << message;
}

OwningOpRef<ModuleOp> headwater::importOnnx(StringRef path,
                                            MLIRContext &context,
                                            const ImportOptions &options) {
  constexpr int maxAttempts = 3;
  context.loadDialect<graph::GraphDialect>();
  OwningOpRef<ModuleOp> module;
  LogicalResult result = reportErrors(path, context, [&] {
    ModelFile file(path, options.evaluate ? ModelFile::Purpose::Evaluate
                                          : ModelFile::Purpose::Train);
    changeSharing(file, options.sharing, &context);
    llvm::StringSet<> lifted = liftInnerWeights(file, options, &context);
    sortAndCheck(file.getProto());
    std::vector<Facts::Equation> equations;
    for (int attempt = 0; attempt < maxAttempts; ++attempt) {
      Importer importer(file, context, options, lifted);
      module = importer.run(equations);
      if (!importer.hasLearnt())
        break;
      equations = importer.getEquations();
    }
  });
  return succeeded(result) ? std::move(module) : nullptr;
}
