import fnopt


class Failing:
    name = "failing"

    def run(self, model, context):
        model.graph.outputs.clear()
        raise RuntimeError("out of\nideas")


@fnopt.hookimpl
def fnopt_pass():
    return Failing()
