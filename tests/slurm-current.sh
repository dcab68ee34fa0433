#!/usr/bin/env bash
# Unpacks Debian 13's SLURM (24.11) into DIR, with its own loader and libraries. The system's
# packages and apt sources stay as they are, and its munge is used. A second call reuses DIR.
# Usage: eval "$(tests/slurm-current.sh DIR)", then start tests/slurm-sandbox.sh in a new folder.
set -euo pipefail
DIR=$(realpath -m "${1:?usage: $0 DIR}")
ROOT=$DIR/root APT=$DIR/apt
LIB=$ROOT/usr/lib/$(uname -m)-linux-gnu

unpack() {
    local mirror
    mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
        awk -v ours="$(. /etc/os-release && echo "$VERSION_CODENAME")" '$1 == ours && !n++ {print $2}')
    mkdir -p "$APT"/{lists,archives}/partial "$ROOT" && : >"$APT/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$APT/sources.list"
    cat >"$APT/conf" <<CONF
Dir::Etc { SourceList "$APT/sources.list"; SourceParts "-"; };
Dir::State { Lists "$APT/lists"; status "$APT/status"; extended_states "$APT/states"; };
Dir::Cache "$APT";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
CONF
    apt-get -c "$APT/conf" -qq --error-on=any update
    apt-get -c "$APT/conf" -qq --download-only --no-install-recommends install slurmctld slurmd slurm-client patchelf
    for deb in "$APT"/archives/*.deb; do dpkg-deb -x "$deb" "$ROOT"; done
}

relocate() { # in the files, since a library path in the environment would reach the jobs
    local loader=("$LIB"/ld-linux-*) file
    patchelf() { "$loader" --library-path "$LIB" "$ROOT/usr/bin/patchelf" --force-rpath --set-rpath "$LIB/slurm-wlm:$LIB" "$@"; }
    patchelf "$LIB"/slurm-wlm/*.so
    mkdir -p "$DIR/bin"
    for file in "$ROOT"/usr/sbin/slurm*-wlm; do mv "$file" "${file%-wlm}"; done
    for file in "$ROOT"/usr/bin/s{acct,alloc,batch,cancel,control,info,queue,run} "$ROOT"/usr/sbin/slurm{ctld,d,stepd}; do
        patchelf --set-interpreter "$loader" "$file"
        [[ $file != */usr/bin/* ]] || ln -sf "$file" "$DIR/bin"
    done
    # The controller starts first, so it adds what this version needs to the sandbox's settings.
    cat >"$DIR/bin/slurmctld" <<WRAPPER
#!/bin/sh
grep -q ^PluginDir= "\$SLURM_CONF" || echo "PluginDir=$LIB/slurm-wlm" >>"\$SLURM_CONF"
echo CgroupPlugin=disabled >"\${SLURM_CONF%/*}/cgroup.conf"
exec "$ROOT/usr/sbin/slurmctld" "\$@"
WRAPPER
    printf '#!/bin/sh\nexec "%s/slurmd" -d "%s/slurmstepd" "$@"\n' "$ROOT/usr/sbin"{,} >"$DIR/bin/slurmd"
    chmod +x "$DIR"/bin/slurm{ctld,d}
}

if [[ ! -e $DIR/ready ]]; then
    { unpack; relocate; } >&2
    rm -r "$APT" && touch "$DIR/ready"
fi
echo "export PATH=$(printf %q "$DIR/bin"):\$PATH"
