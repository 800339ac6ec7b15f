raise ImportError("the vendor library is missing")
