"""An import-linter contract: a module named with an underscore belongs to its parent package."""

from importlinter import Contract, ContractCheck, output


def trespasses(importer, imported):
    parts = imported.split(".")
    owners = [".".join(parts[:at]) for at, part in enumerate(parts) if part.startswith("_")]
    return any(not f"{importer}.".startswith(f"{owner}.") for owner in owners)


class PrivateModules(Contract):
    def check(self, graph, verbose):
        found = [
            (importer, imported)
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if trespasses(importer, imported)
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for importer, imported in check.metadata["found"]:
            output.print_error(f"{importer} imports {imported}")
