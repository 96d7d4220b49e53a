def prepare(row):
    return row["text"] and f"the {row['text']}"


def describe(outputs, row):
    return {"first": outputs["embedding"][0], "page": row["url"].upper()}
