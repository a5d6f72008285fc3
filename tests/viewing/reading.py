"""Reading what a page is told."""

import json
import re


def facts(g, **options):
    return json.loads(re.search(r'application/json">(.*?)</script>', g.to_html(**options))[1])


def tensor(page, label):
    (found,) = [x for x in page["tensors"] if x["label"] == label]
    return found


def numbers(page, picture):
    return [float(cell) for cell in page["pictures"][picture][3].split()]


def outline(group):
    """The titles of the groups in a group, and None for each op."""
    return [x["title"] if isinstance(x, dict) else None for x in group["children"]]


def shown(page):
    """The curves that the page opens with."""
    return [curve for curve in page["curves"] if curve["isShown"]]


def states(page):
    return [[page["tensors"][at]["label"] for at in curve["tensors"]] for curve in shown(page)]
