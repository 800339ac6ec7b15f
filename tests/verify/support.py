import fnopt
from tests.support import parse


def verification_of(original, candidate, **keywords):
    try:
        return fnopt.verify_models(original, candidate, **keywords)
    except fnopt.VerificationError as error:
        return error.verification


def verdict(first, second, header="(float[N,4] x) => (float[?,?] y)", opset=18, constants=None, **keywords):
    """Compare two graph bodies that have the same header."""
    models = [parse(f"{header} {{ {body} }}", opset, **constants or {}) for body in (first, second)]
    return verification_of(*models, **keywords)


def verdict_on_change(text, right, wrong, *, opset=18, constants=None, **keywords):
    """Compare the model `text` with `right` in place of each @ to the same with `wrong` there."""
    models = [parse(text.replace("@", each), opset, **constants or {}) for each in (right, wrong)]
    return verification_of(*models, **keywords)
