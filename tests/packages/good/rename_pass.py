import time

import fnopt


class Rename:
    name = "rename"

    def run(self, model, context):
        if context.options.get("chatty"):
            print(context.devices, context.jit_level)
        time.sleep(context.options.get("pause", 0))
        model.graph[-1].op_type = context.options.get("last_op", model.graph[-1].op_type)
        model.graph.name = repr(context.options.get("to", "renamed"))


@fnopt.hookimpl
def fnopt_pass():
    return Rename()
