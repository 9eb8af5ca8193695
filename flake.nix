{
  description = "The environment that rafters is developed and measured in";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs =
    { nixpkgs, ... }:
    let
      pkgs = nixpkgs.legacyPackages.x86_64-linux;
    in
    {
      # Nix gives the interpreter and the tools. Every Python package comes from the lock.
      devShells.x86_64-linux.default = pkgs.mkShell {
        packages = [
          pkgs.actionlint
          pkgs.git
          pkgs.gnumake
          pkgs.python312
          pkgs.shellcheck
          pkgs.uv
        ];
        RAFTERS_NIX_PYTHON = "${pkgs.python312}";
        # Wheels expect these of the system.
        RAFTERS_NIX_LIBRARIES = pkgs.lib.makeLibraryPath [
          pkgs.stdenv.cc.cc.lib
          pkgs.zlib
        ];
        shellHook = "source ${./nix/shell-hook.sh}";
      };
    };
}
